"""Tiny random transformers models, and transformers' own answers to compare with."""

import functools
import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CORPUS = [
    "the quick brown fox jumps over the lazy dog and the cat sat on the mat",
    '{"name": "value", "count": 12, "items": [true, false, null]} THE END',
    "naïve café, 日本語のテキスト, and emoji 🙂 too",
]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
EOS = 1

_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
MIXED_LAYERS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
_GEMMA = _SHAPE | {"head_dim": 32, "query_pre_attn_scalar": 20}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 64}
_GEMMA4 = _SHAPE | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 9}
_HYBRID = _SHAPE | {"head_dim": 32, "num_hidden_layers": 3}
_HYBRID |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_HYBRID |= {"linear_num_key_heads": 2, "linear_key_head_dim": 24}
_HYBRID |= {"linear_num_value_heads": 4, "linear_value_head_dim": 16}

# name: (model type, config). Windows are short, so that every test runs past them.
FAMILIES = {
    "llama": ("llama", _SHAPE),
    "llama-odd": (
        "llama",
        _SHAPE
        | {"hidden_size": 57, "intermediate_size": 301, "num_attention_heads": 3, "head_dim": 42}
        | {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}
        | {"tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE},
    ),
    "llama-gelu": ("llama", _SHAPE | {"hidden_act": "gelu"}),
    "mistral": ("mistral", _SHAPE | {"sliding_window": 9}),
    "ministral": ("ministral", _SHAPE | MIXED_LAYERS | {"head_dim": 16}),
    "qwen2": ("qwen2", _SHAPE | MIXED_LAYERS | {"use_sliding_window": True}),
    "qwen3": ("qwen3", _SHAPE | {"head_dim": 32, "rope_parameters": _YARN}),
    "gemma": ("gemma", _SHAPE | {"head_dim": 32}),
    "gemma2": ("gemma2", _GEMMA | MIXED_LAYERS | {"attn_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | MIXED_LAYERS),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512}),
    "bloom": ("bloom", {"hidden_size": 96, "n_layer": 2, "n_head": 6}),
    "gpt_neox": ("gpt_neox", _SHAPE),
    "granite": ("granite", _SHAPE | {"logits_scaling": 2.0, "attention_multiplier": 0.1}),
    "olmo2": ("olmo2", _SHAPE),
    "phi3": ("phi3", _SHAPE | {"sliding_window": 9}),
    "smollm3": ("smollm3", _SHAPE | {"no_rope_layers": [1, 0]}),
    "starcoder2": ("starcoder2", _SHAPE | {"sliding_window": 9}),
    "opt": ("opt", _SHAPE | {"ffn_dim": 96, "word_embed_proj_dim": 32}),
    "granitemoe": ("granitemoe", _SHAPE | _LOCAL_EXPERTS),
    "qwen3_moe": ("qwen3_moe", _SHAPE | _EXPERTS | {"mlp_only_layers": [0]}),
    "mixtral": ("mixtral", _SHAPE | _LOCAL_EXPERTS | {"sliding_window": 9}),
    "gpt_oss": (
        "gpt_oss",
        _SHAPE
        | _LOCAL_EXPERTS
        | MIXED_LAYERS
        | {"head_dim": 16, "swiglu_limit": 1.5, "rope_parameters": _YARN | {"truncate": False}},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": MIXED_LAYERS["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320},
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | MIXED_LAYERS
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
        | {"hidden_size_per_layer_input": 0},
    ),
    "qwen3_5": ("qwen3_5_text", _HYBRID),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64, "linear_value_head_dim": 80},
    ),
}
# With experts, shared keys or recurrent layers.
RECENT = ("qwen3_moe", "mixtral", "gpt_oss", "gemma4", "gemma4-moe", "qwen3_5", "qwen3_5_moe")


@functools.cache
def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


@functools.cache
def sentencepiece_tokenizer():
    """As in Llama 2: words carry their leading space, and unknown characters fall back to bytes."""
    words = sorted({f"▁{word}" for word in CORPUS[0].split()} | {"▁", "ing", "s"})
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    tokenizer = Tokenizer(models.Unigram([(p, -1.0) for p in pieces], 0, byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


@functools.cache
def t5_tokenizer():
    """SentencePiece with no bytes to fall back on."""
    words = [f"▁{word}" for word in sorted(set(CORPUS[0].split()))]
    pieces = ["<s>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyzé", *words]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 2))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def word_tokenizer(size):
    words = ["<s>", "</s>", *(f"w{index}" for index in range(2, size))]
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(words)}, "<s>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def is_offset(family, name):
    """Whether a norm's weight is stored less 1, or must be small lest attention be too sharp."""
    if family.startswith("gemma4"):
        return "q_norm" in name
    return "gemma" in family or (family.startswith("qwen3_5") and "linear_attn" not in name)


def save_model(
    folder,
    family="llama",
    *,
    seed=0,
    noise=0.0,
    dtype=torch.float32,
    tokenizer=None,
    eos=EOS,
    shard="1GB",
    template=CHAT_TEMPLATE,
    generation=(),
    **overrides,
):
    """`noise` makes a draft: a model that resembles the one with the same seed."""
    tokenizer = tokenizer or byte_level_tokenizer()
    model_type, settings = FAMILIES[family]
    ids = {
        "bos_token_id": 0,
        "eos_token_id": list(eos) if isinstance(eos, tuple) else eos,
        "pad_token_id": None,
    }
    settings = {"vocab_size": tokenizer.get_vocab_size()} | ids | settings | overrides
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **settings)
    )
    for strength, generator in ((None, seed), (noise, seed + 1000)):
        torch.manual_seed(generator)
        for name, weight in model.named_parameters():
            # Norms and biases are random too: ones and zeros would hide a mistake in using them.
            values = torch.randn_like(weight) * (
                0.2 if weight.dim() == 1 else 1.3 / weight.shape[-1] ** 0.5
            )
            is_scale = weight.dim() == 1 and "bias" not in name and not is_offset(family, name)
            values -= 3 * name.endswith("A_log")  # so that a state lasts
            weight.data = values + is_scale if strength is None else weight.data + strength * values
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.fill_(0.75)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    edit_json(f"{folder}/generation_config.json", **dict(generation))
    return str(folder)


def edit_json(file, **changes):
    """None removes a key."""
    content = json.loads(Path(file).read_text()) | changes
    removed = {key for key, value in changes.items() if value is None}
    Path(file).write_text(json.dumps({k: v for k, v in content.items() if k not in removed}))


def with_tokens(tokenizer, added=(), special=()):
    extended = Tokenizer.from_str(tokenizer.to_str())
    extended.add_tokens(list(added))
    extended.add_special_tokens(list(special))
    return extended


@functools.cache
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).requires_grad_(False)


def reference_logits(folder, tokens):
    return reference(folder)(torch.tensor([tokens]), use_cache=False).logits[0]


def reference_greedy(folder, prompt, count, **options):
    ids = torch.tensor([prompt])
    options = {"eos_token_id": None, "pad_token_id": 0} | options
    output = reference(folder).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()
