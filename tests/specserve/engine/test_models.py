"""The engine's logits, against transformers' and against its own."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from specserve.engine.models import general
from specserve.errors import SetupError
from specserve.protocol.proposals import ROOT
from tests.support import tiny
from tests.support.engine import Sequence, compute, open_runner, path, prefill, prepare

TOKENS = random.Random(0).choices(range(320), k=170)


def assert_same(ops, actual, expected):
    """To the bit on a CPU. cuBLAS picks its order of summation by the number of rows."""
    tolerance = 0 if ops.device.type == "cpu" else 0.1
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_match_transformers(model, ops, family):
    logits = torch.stack(prefill(open_runner(model(family), ops), TOKENS))
    torch.testing.assert_close(
        logits, tiny.reference_logits(model(family), TOKENS), rtol=0, atol=2e-4
    )


_ROPE = {"rope_theta": 1e4, "factor": 3.0}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": _ROPE | {"rope_type": "linear"}}),
        ("llama", {"rope_parameters": _ROPE | {"rope_type": "dynamic"}}),
        ("llama", {"sliding_window": 9, "pretraining_tp": 2, "attention_dropout": 0.5}),
        ("mistral", {"sliding_window": None, "head_dim": 24}),
        ("qwen2", {"layer_types": None, "max_window_layers": 1, "tie_word_embeddings": True}),
        ("qwen2", {"layer_types": None, "use_sliding_window": False}),
        ("qwen3", {"attention_bias": True, "use_sliding_window": True} | tiny.MIXED_LAYERS),
        ("gemma2", {"final_logit_softcapping": 1.0, "attention_bias": True}),
        ("gemma3", {"final_logit_softcapping": 1.0, "attn_logit_softcapping": 1.0}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
        ("gpt2", {"reorder_and_upcast_attn": True}),
        ("bloom", {"apply_residual_connection_post_layernorm": True}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
        ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9}),
        ("gemma4", {"attention_bias": True, "tie_word_embeddings": False}),
        ("qwen3_5", {"attention_bias": True, "linear_num_key_heads": 4}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("smollm3", {"use_sliding_window": True} | tiny.MIXED_LAYERS),
    ],
)
def test_no_setting_of_a_model_is_ignored(ops, tmp_path, family, settings):
    folder = tiny.save_model(tmp_path, family, **settings)
    logits = torch.stack(prefill(open_runner(folder, ops), TOKENS))
    torch.testing.assert_close(logits, tiny.reference_logits(folder, TOKENS), rtol=0, atol=2e-4)


def test_yarn_extends_the_stated_context(ops, tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3", max_position_embeddings=128)
    runner = open_runner(folder, ops)
    assert runner.context_length == 512
    logits = torch.stack(prefill(runner, TOKENS))
    torch.testing.assert_close(logits, tiny.reference_logits(folder, TOKENS), rtol=0, atol=2e-4)


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("kind", "family", "vision"),
    [
        ("gemma3", "gemma3", {"num_attention_heads": 2}),
        ("gemma4", "gemma4", {"num_attention_heads": 2, "num_key_value_heads": 2}),
        ("mistral3", "mistral", {"num_attention_heads": 2}),
        ("qwen3_5", "qwen3_5", {"num_heads": 2, "depth": 1}),
        ("qwen3_5_moe", "qwen3_5_moe", {"num_heads": 2, "depth": 1}),
    ],
)
def test_a_multimodal_checkpoint_gives_its_text_model(model, ops, tmp_path, kind, family, vision):
    text = transformers.AutoConfig.from_pretrained(model(family)).to_dict() | {"pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=_TOWER | vision
    )
    whole = (
        transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    )
    whole.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(model(family)).save_pretrained(tmp_path)
    tokens = [token for token in TOKENS if token != getattr(config, "image_token_id", None)]
    logits = torch.stack(prefill(open_runner(str(tmp_path), ops), tokens))
    torch.testing.assert_close(logits, whole(torch.tensor([tokens])).logits[0], rtol=0, atol=2e-4)


@pytest.mark.parametrize("family", ["llama-odd", "gemma2", "gpt2"])
@pytest.mark.parametrize(
    ("dtype", "as_draft", "error"),
    [(torch.float16, False, 0.004), (torch.bfloat16, False, 0.03), (torch.bfloat16, True, 0.15)],
)
def test_narrow_types_stay_close(model, ops, family, dtype, as_draft, error):
    folder = model(family, dtype=dtype, shard="100KB")
    logits = torch.stack(prefill(open_runner(folder, ops, as_draft=as_draft), TOKENS))
    expected = tiny.reference_logits(folder, TOKENS)
    assert (logits - expected).norm() / expected.norm() < error


@pytest.mark.parametrize(
    "family", ["llama-odd", "mistral", "qwen3", "gemma2", "gpt2", "bloom", *tiny.RECENT]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_history_of_trees_and_rollbacks_equals_a_fresh_prefill(model, ops, family, dtype):
    runner, rng = open_runner(model(family, dtype=dtype), ops), random.Random(1)
    sequences = [Sequence(runner) for _ in range(3)]
    for sequence in sequences:  # a common start, so that pages get shared
        sequence.extend(TOKENS[:70])
        runner.cache.share_prefix(sequence.slot)
        compute(runner, sequence, chunk=rng.randint(1, 40))
    assert 64 - ops.page_size * bool(runner.cache.recent) <= sequences[1].record["reused"] <= 64

    for _ in range(25):
        for sequence in sequences:
            action, keep, tree = rng.random(), len(sequence.tokens), []
            kept = path(sequence.record, rng.randrange(ROOT, sequence.record["nodes"]))
            for node, token in enumerate(rng.sample(range(320), rng.choice([0, 3, 12, 40]))):
                tree.append((token, rng.randrange(max(ROOT, node - 4), node)))
            new = kept * (action < 0.9) + rng.choices(range(320), k=rng.choice([1, 1, 1, 12]))
            sequence.extend(new, rng.randint(1, keep) if action < 0.2 else keep, tree)

        spans = [(s, s.pending, int(s.record["nodes"]) + 1) for s in sequences]
        batch = prepare(runner, spans)().clone().cpu().split([span[-1] for span in spans])
        for sequence, logits in zip(sequences, batch, strict=True):
            node = rng.randrange(ROOT, sequence.record["nodes"])
            fresh = prefill(runner, sequence.tokens + path(sequence.record, node))
            assert_same(ops, logits[node + 1], fresh[-1])

    for sequence in sequences:
        sequence.release()
    assert runner.pool.free == runner.pool.count


def test_a_prompt_may_skip_the_layers_that_store_nothing(model, ops):
    runner = open_runner(model("gemma4"), ops)
    sequence = Sequence(runner)
    sequence.extend(TOKENS[:50])
    prepare(runner, [(sequence, 40, 0)])()
    assert_same(ops, compute(runner, sequence)[-1], prefill(runner, TOKENS[:50])[-1])


@pytest.mark.parametrize("family", ["gemma4", "gemma4-moe"])
def test_only_wanted_rows_pass_the_layers_that_store_nothing(model, ops, family):
    runner = open_runner(model(family), ops)
    prompt, chunk, tree = (Sequence(runner, bytes([scope])) for scope in range(3))
    prompt.extend(TOKENS[:50])
    chunk.extend(TOKENS[60:90])
    tree.extend(TOKENS[100:111], tree=[(8, ROOT), (9, ROOT)])
    actual = prepare(runner, [(prompt, 50, 1), (chunk, 20, 0), (tree, 13, 3)])().clone().cpu()
    texts = (TOKENS[:50], *(TOKENS[100:111] + more for more in ([], [8], [9])))
    assert_same(ops, actual, torch.stack([prefill(runner, text)[-1] for text in texts]))


@pytest.mark.parametrize("outputs", [0, 1])
def test_a_head_gets_every_rows_state_even_from_a_layer_that_stores_nothing(model, ops, outputs):
    runner = open_runner(model("gemma4"), ops)
    runner.executor.tap([3])
    (sequence := Sequence(runner)).extend(TOKENS[:30])
    prepare(runner, [(sequence, 30, outputs)])()
    source = transformers.AutoModelForCausalLM.from_pretrained(model("gemma4"))
    expected = source(torch.tensor([TOKENS[:30]]), output_hidden_states=True).hidden_states[3][0]
    actual = runner.executor.model.taps.states[:30, 0].float().cpu()
    torch.testing.assert_close(actual, expected.detach(), rtol=0.01, atol=1e-3)


def test_accepted_guesses_are_not_computed_again(model, ops):
    runner = open_runner(model(), ops)
    sequence = Sequence(runner)
    sequence.extend([5, 6, 7], tree=[(8, ROOT), (9, ROOT), (10, 0), (11, 1)])
    compute(runner, sequence)
    sequence.extend([9, 11, 12])
    assert sequence.pending == 1


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("mamba", {}, "layers have no kernel|does not use transformers' attention"),
        ("xglm", {"attention_heads": 4, "num_layers": 1}, "attention interface|unexpected keyword"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "whose conv layers have no kernel"),
        ("bert", {}, "off transformers' own after a rollback"),
        ("t5", {}, "has an encoder"),
        ("vit", {}, "does not generate text"),
    ],
)
def test_a_model_that_would_give_other_text_is_refused(
    ops, model, tmp_path, kind, settings, reason
):
    config = transformers.AutoConfig.for_model(kind, **tiny.FAMILIES["llama"][1], **settings)
    config.vocab_size = 320
    shutil.copytree(model(), tmp_path, dirs_exist_ok=True)
    config.save_pretrained(tmp_path)
    if kind not in ("t5", "vit"):
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=reason):
        open_runner(tmp_path, ops)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_window_that_only_the_mask_has_is_noticed(ops, model, monkeypatch, dtype):
    def hidden(*given, sliding_window, **options):
        return general._delegate(*given, **options)

    folder = model("starcoder2", sliding_window=400, dtype=dtype)
    open_runner(folder, ops)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "specserve", hidden)
    with pytest.raises(SetupError, match="off transformers' own"):
        open_runner(folder, ops)


def test_missing_weights_are_refused(ops, tmp_path):
    file = Path(tiny.save_model(tmp_path), "model.safetensors")
    weights = {k: v.clone() for k, v in load_file(file).items() if "1.mlp.up" not in k}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(SetupError, match=r"lacks 1 weights, such as model\.layers\.1\.mlp\.up"):
        open_runner(tmp_path, ops)


def test_a_model_too_large_is_refused_before_it_is_read(model, ops, tmp_path):
    config = json.loads(Path(model(), "config.json").read_text()) | {"intermediate_size": 2**32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=r"needs 6144\.0 GB of memory; .* are free on"):
        open_runner(tmp_path, ops)


def test_a_cache_too_large_or_too_small_is_refused(model, ops):
    for size, message in ((2**50, "--cache-gb is more than"), (2**10, "too little memory")):
        with pytest.raises(SetupError, match=message):
            open_runner(model(), ops, cache_bytes=size)


def test_longrope_stops_where_its_angles_would_change(ops, tmp_path):
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    folder = tiny.save_model(
        tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=170
    )
    runner = open_runner(folder, ops)
    assert runner.context_length == 170
    logits = torch.stack(prefill(runner, TOKENS))
    torch.testing.assert_close(logits, tiny.reference_logits(folder, TOKENS), rtol=0, atol=2e-4)
