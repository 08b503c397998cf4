"""Limits that requests are checked against. docs/api.md lists them for users."""

MAX_TREE_NODES = 63  # a row's ancestors are the bits of one signed 64-bit integer
MAX_BATCH_NODES = 4096  # that a batch may put a price on
MAX_GAMMA = 32
MAX_STEPS = 16  # of plain decoding, in one call
MAX_SUPPORT = 64  # tokens in a distribution that the draft sends
MAX_HIDDEN_LAYERS = 16  # that a head reads
MAX_STATE_TOKENS = 2048  # at a prompt's end, that a head is shown; few were trained on more
MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 4096
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024
MAX_CHARACTERS_PER_TOKEN = 16  # of context; prose has about 4
MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_TOKENIZED = 2**17  # or the context, if that is longer: tokens counted or truncated
MAX_GRAMMAR_PARTS = 1000  # rules and parentheses in GBNF, through which llguidance recurses
MAX_TEMPLATE_CHARACTERS = 2**16  # of chat_template_kwargs
MAX_SALT_CHARACTERS = 1024
MAX_REQUEST_BYTES = 16 * 2**20
MAX_SESSIONS = 4096
MAX_CONSTRAINT_BYTES = 2**18
MAX_SCHEMA_KEYS, MAX_SCHEMA_DEPTH = 10_000, 1000  # about half of what overflows an 8 MB stack
MAX_CHOICES = 128  # of one HTTP request
MAX_JSON_ENTRIES = 50_000  # of a list or object in an HTTP body, other than the prompt
MAX_JSON_COMMAS, MAX_JSON_BRACKETS = 2**21, 2**18  # in an HTTP body, its texts included
