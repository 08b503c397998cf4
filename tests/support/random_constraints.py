"""Random constraints that each allow some short output."""

import re

# Added tokens of the tests' tokenizers, what a normaliser would change, and what needs escaping.
WORDS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "<filename>",
    "</s>",
    "<s>",
    "été",
    "e\u0301",
    " the",
]
WORDS += ["fox", " ", "\n", '"', "\\", "/", "日本", "🙂", "\x01", "\x7f", "<0x41>", "▁", "Ġ", "1"]
_CLASSES = [r"\d", r"\D", r"\w", r"\W", r"\s", r"\S", ".", r"[^\d\s]", r"[\w-]", r"[^\W\d]"]
_CLASSES += ["[a-f&&]", r"[\[\]a]", "[+--]", "[é-ü]", r"[\s\S]", r"\<", "[^a-z]", r"\x41"]
_FORMATS = ["date", "date-time", "time", "uuid", "ipv4", "ipv6", "uuid4"]


def text(rng):
    return "".join(rng.choices(WORDS, k=rng.randint(1, 3)))


def regex(rng, depth=2):
    def part():
        if depth and rng.random() < 0.3:
            return f"(?:{regex(rng, depth - 1)}|{regex(rng, depth - 1)})"
        return rng.choice([rng.choice(_CLASSES), f"(?:{re.escape(rng.choice(WORDS))})"])

    counts = ["", "", "?", "{2}", "{1,3}", "{,2}"]
    return "".join(part() + rng.choice(counts) for _ in range(rng.randint(1, 3)))


def _number(rng):
    low = rng.choice([-50, 0, 7, 2**53 + 1, -(2**62) - 1])
    high = low + (10**5 if abs(low) > 99 else rng.choice([9, 100]))
    names = rng.choice([("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")])
    step = {"multipleOf": rng.choice([3, 7])} if rng.random() < 0.3 and abs(low) < 99 else {}
    return {"type": "integer", **dict(zip(names, (low, high), strict=True)), **step}


def _object(rng, depth):
    keys = [*dict.fromkeys(text(rng) for _ in range(rng.randint(1, 3)))]
    properties = {key: schema(rng, depth) for key in keys}
    required = rng.sample(keys, rng.randint(0, len(keys)))
    if rng.random() < 0.3:
        properties["loop"] = {"$ref": "#/$defs/endless"}
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": required}


def _map(rng, depth):
    names = rng.choice([{"enum": [text(rng), "b"]}, {"pattern": f"^{regex(rng, 0)}$"}])
    limit = {} if "enum" in names else {"maxProperties": 2}
    values = {"additionalProperties": schema(rng, depth)}
    return {"type": "object", "propertyNames": {"type": "string", **names}, **values, **limit}


def schema(rng, depth=2):
    kinds = [
        lambda: {"type": "string", "maxLength": rng.randint(1, 6), "minLength": rng.randint(0, 1)},
        lambda: {"type": "string", "pattern": f"^{regex(rng, 1)}$"},
        lambda: {"type": "string", "format": (name := rng.choice(_FORMATS)), "title": name},
        lambda: {"enum": [text(rng), rng.choice([None, 1.5, True, [1], {"format": "x"}])]},
        lambda: _number(rng),
    ]
    nested = [
        lambda: _object(rng, depth - 1),
        lambda: _map(rng, depth - 1),
        lambda: {"type": "array", "items": schema(rng, depth - 1), "maxItems": 2.0},
        lambda: {"anyOf": [schema(rng, depth - 1), {"$ref": "#/$defs/endless"}]},
    ]
    return rng.choice(kinds + 2 * nested * bool(depth))()


def constraint(rng):
    endless = {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/endless"}},
        "required": ["a"],
    }
    return rng.choice(
        [
            lambda: {"choices": [text(rng) for _ in range(rng.randint(1, 3))]},
            lambda: {"regex": regex(rng)},
            lambda: {"json_schema": schema(rng) | {"$defs": {"endless": endless}}},
        ]
    )()
