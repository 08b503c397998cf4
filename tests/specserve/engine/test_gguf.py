"""GGUF files, against the `gguf` library's own reading of them and transformers' logits."""

import asyncio

import numpy as np
import pytest
import tokenizers
import torch
from gguf import GGMLQuantizationType as Type

from specserve import v1
from specserve.engine.checkpoint import Checkpoint, gguf_names
from specserve.engine.loader import formats, load
from specserve.engine.loader.formats.gguf import blocks, tokenizer
from specserve.engine.settings import ModelSettings
from specserve.errors import SetupError
from tests.support import gguf_files, tiny
from tests.support.engine import open_runner, prefill
from tests.support.gguf_files import WIDE
from tests.support.quantised import dequantise

TOKENS = list(range(5, 75))
MIXED = [Type.Q6_K, Type.Q4_K, Type.Q4_K, Type.Q8_0, Type.F16, Type.Q5_K, Type.Q4_0]
# Three value heads to a key head, which cut the blocks of 256 apart.
HYBRID = {"linear_num_value_heads": 6, "linear_value_head_dim": 128}
LLAMA3 = WIDE | {
    "tie_word_embeddings": True,
    "rope_parameters": tiny.FAMILIES["llama-odd"][1]["rope_parameters"],
}


@pytest.fixture
def file(model, tmp_path):
    gguf_files.write(model(**WIDE), tmp_path / "tiny-Q8_0.gguf", [Type.Q8_0])
    return tmp_path / "tiny-Q8_0.gguf"


def logits(ops, name, tokens=TOKENS):
    return torch.stack(prefill(open_runner(name, ops), tokens))


def relative_error(actual, model, tokens=TOKENS):
    expected = model(torch.tensor([tokens])).logits[0]
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("kind", blocks.NATIVE, ids=lambda kind: kind.name)
def test_weights_are_the_files_own_to_the_bit(model, tmp_path, kind):
    expected = gguf_files.write(model(**WIDE), tmp_path / "m.gguf", [kind]).state_dict()
    tensors = formats_of(tmp_path / "m.gguf")
    assert tensors.keys() == expected.keys()
    for name, weight in expected.items():
        assert torch.equal(
            dequantise(tensors[name]) if weight.dim() == 2 else tensors[name], weight
        )


def test_putting_a_hybrids_heads_back_in_order_rounds_nothing(tmp_path):
    folder = tiny.save_model(tmp_path / "source", "qwen3_5", **WIDE, **HYBRID)
    expected = gguf_files.write(folder, tmp_path / "m.gguf", [Type.Q4_K, Type.Q6_K]).state_dict()
    tensors = formats_of(tmp_path / "m.gguf")
    for name in (name for name in expected if "_proj" in name):
        assert torch.equal(dequantise(tensors[name]), expected[name]), name


def formats_of(file):
    with formats.opened(Checkpoint(file.parent, gguf=(file,))) as (_, tensors):
        return tensors


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", LLAMA3 | {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", WIDE | {"use_sliding_window": False, "layer_types": None}),
        ("qwen3", WIDE | {"head_dim": 64}),
        ("qwen3_5", WIDE | HYBRID),
        ("gemma4", WIDE),
    ],
)
@pytest.mark.parametrize(
    ("kinds", "error"),
    [([Type.F32], 1e-5), ([Type.BF16], 0.03), (MIXED, 0.04)],
    ids=["f32", "bf16", "mixed"],
)
def test_logits_are_those_of_the_dequantised_model(ops, tmp_path, family, settings, kinds, error):
    folder = tiny.save_model(tmp_path / "source", family, **settings)
    expected = gguf_files.write(folder, tmp_path / "m.gguf", kinds)
    assert relative_error(logits(ops, tmp_path / "m.gguf"), expected) < error


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"sliding_window": None}),
        (
            "qwen3_moe",
            {"mlp_only_layers": [], "norm_topk_prob": True, "moe_intermediate_size": 256},
        ),
        ("gpt_oss", {"swiglu_limit": 7.0, "head_dim": 64}),
        # All of them, since the state would carry a choice that rounding tips into every later row.
        ("qwen3_5_moe", HYBRID | {"num_experts_per_tok": 6}),
        ("gemma4-moe", {}),
    ],
)
@pytest.mark.parametrize(
    ("kinds", "error"), [([Type.F32], 1e-5), ([Type.MXFP4, Type.Q8_0], 0.05), (MIXED, 0.05)]
)
def test_mixtures_of_experts(ops, tmp_path, family, settings, kinds, error):
    folder = tiny.save_model(tmp_path / "source", family, **WIDE, **settings)
    expected = gguf_files.write(folder, tmp_path / "m.gguf", kinds)(torch.tensor([TOKENS])).logits[
        0
    ]
    errors = (logits(ops, tmp_path / "m.gguf") - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < error  # rounding makes a few rows choose other experts


def merged(stored):
    """As newer converters write them, and with a block that predicts a further token."""
    for both, one, other in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
    ):
        names = [name for name in stored if f".{one}." in name]
        assert names
        for name in names:
            (first, kind), (second, _) = stored.pop(name), stored.pop(name.replace(one, other))
            stored[name.replace(one, both)] = (np.concatenate([first, second], -2), kind)
    return stored | {"blk.3.nextn.enorm.weight": stored["output_norm.weight"]}


@pytest.mark.parametrize("kind", [Type.F32, Type.Q8_0], ids=lambda kind: kind.name)
def test_merged_tensors_and_a_block_for_further_tokens_change_nothing(ops, tmp_path, kind):
    folder = tiny.save_model(tmp_path / "source", "qwen3_5_moe", **WIDE, **HYBRID)
    gguf_files.write(folder, tmp_path / "apart.gguf", [kind])
    further = {"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 1}
    gguf_files.write(folder, tmp_path / "merged.gguf", [kind], further, edit=merged)
    assert torch.equal(logits(ops, tmp_path / "merged.gguf"), logits(ops, tmp_path / "apart.gguf"))


@pytest.mark.parametrize(
    ("family", "lost", "named"),
    [("qwen3_5", "blk.0.ssm_dt.bias", "dt_bias"), ("gemma4", "blk.1.attn_q.weight", "q_proj")],
)
def test_a_missing_tensor_is_named(ops, tmp_path, family, lost, named):
    def lose(stored):
        del stored[lost]
        return stored

    folder = tiny.save_model(tmp_path / "source", family)
    gguf_files.write(folder, tmp_path / "m.gguf", [Type.F32], edit=lose)
    with pytest.raises(SetupError, match=f"it lacks .*{named}"):
        logits(ops, tmp_path / "m.gguf")


@pytest.mark.triton
def test_triton_runs_a_mixed_file(triton_ops, tmp_path):
    folder = tiny.save_model(tmp_path / "source", **LLAMA3, num_hidden_layers=1)
    expected = gguf_files.write(folder, tmp_path / "m.gguf", MIXED)
    assert (
        relative_error(logits(triton_ops, tmp_path / "m.gguf", TOKENS[:9]), expected, TOKENS[:9])
        < 0.01
    )


def test_tied_embeddings_that_cannot_be_looked_up_are_refused(ops, tmp_path):
    folder = tiny.save_model(tmp_path / "source", **LLAMA3)
    gguf_files.write(folder, tmp_path / "m.gguf", [Type.MXFP4], table=Type.MXFP4)
    with pytest.raises(SetupError, match="embeddings are quantised in a way"):
        logits(ops, tmp_path / "m.gguf")


def test_a_type_with_no_kernel_is_dequantised_and_named(ops, model, tmp_path, caplog):
    expected = gguf_files.write(model(**WIDE), tmp_path / "m.gguf", [Type.Q3_K, Type.Q8_0])
    assert relative_error(logits(ops, tmp_path / "m.gguf"), expected) < 0.04
    assert "dequantised to float16" in caplog.text
    assert "Q3_K" in caplog.text


def test_split_files_load_from_any_of_them_and_a_missing_one_is_named(ops, model, file, tmp_path):
    gguf_files.write(model(**WIDE), tmp_path / "m.gguf", [Type.Q8_0], split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("m-*-of-00003.gguf"))
    assert torch.equal(logits(ops, second), logits(ops, file))
    third.unlink()
    with pytest.raises(SetupError, match=f"there is no file .*{third.name}"):
        logits(ops, first)
    with pytest.raises(SetupError, match="it is one of 3 files"):
        logits(ops, first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("share", [0, 0.00001, 0.001, 0.5, 0.9999])
def test_a_file_that_is_cut_short_says_so(ops, file, share):
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    with pytest.raises(SetupError, match=r"tiny-Q8_0\.gguf is cut short"):
        logits(ops, file)


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"general.architecture": "mamba"}, "it is a mamba model"),
        ({"prism.hadamard.version": 1}, "rotated by a Hadamard transform"),
        ({"llama.expert_count": 8}, "lacks llama.expert_used_count"),
        ({"llama.rope.scaling.type": "longrope"}, "rope scaling is longrope"),
        ({"llama.rope.dimension_count": 8}, "only a part of each head"),
        ({"llama.block_count": 3}, "lacks 9 weights"),
        ({"llama.block_count": 1}, "a weight that its model lacks"),
        ({"llama.feed_forward_length": 256}, "and its config says"),
        ({"tokenizer.ggml.pre": "falcon"}, "splits as 'falcon'"),
        ({"tokenizer.ggml.model": "rwkv"}, "of the kind 'rwkv'"),
    ],
)
def test_what_would_give_wrong_text_is_refused(ops, model, tmp_path, metadata, reason):
    gguf_files.write(model(), tmp_path / "m.gguf", [Type.Q8_0], metadata)
    with pytest.raises(SetupError, match=reason):
        logits(ops, tmp_path / "m.gguf")


def test_the_tokenizer_template_and_defaults_come_from_the_file(ops, model, tmp_path):
    metadata = {"general.sampling.temp": 0.5, "general.sampling.top_k": 7}
    metadata["tokenizer.ggml.suppress_tokens"] = [9]
    gguf_files.write(model(), tmp_path / "m.gguf", [Type.F16], metadata)
    loaded, source = (load(ModelSettings(str(n)), ops) for n in (tmp_path / "m.gguf", model()))
    assert loaded.default_sampling == v1.Sampling(temperature=0.5, top_k=7, logit_bias={9: -100})
    assert (loaded.eos_tokens, loaded.tokenizer.chat_template) == ([1], tiny.CHAT_TEMPLATE)
    assert loaded.tokenizer.special_tokens == source.tokenizer.special_tokens
    ours, theirs = (tokenizers.Tokenizer.from_str(each.tokenizer.json) for each in (loaded, source))
    for text in [*tiny.CORPUS, "<s>it's  12345\n\n </s> "]:
        assert ours.encode(text).ids == theirs.encode(text).ids


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2}
    tokens = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    fields = {"model": "llama", "tokens": tokens, "bos_token_id": 1, "unknown_token_id": 0}
    fields |= {"token_type": [2, 3, *[6] * 256, *[1] * 7], "scores": [0] * 258 + [*pieces.values()]}
    tokenizer.save({f"tokenizer.ggml.{key}": value for key, value in fields.items()}, tmp_path)
    built = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    encoded = built.encode("abc é")
    assert encoded.tokens == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert built.decode(encoded.ids) == "abc é"


def test_gemma_merges_as_stated_and_its_markers_are_special(tmp_path):
    tokens = ["<bos>", "<turn|>", "<|tool_response>", "▁", "a", "b", "ab", "▁a"]
    fields = {"model": "gemma4", "tokens": tokens, "token_type": [3, 3, 4, *[1] * 5]}
    fields |= {"merges": ["▁ a", "a b"], "bos_token_id": 0, "add_space_prefix": False}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    tokenizer.save(metadata, tmp_path)
    built = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    encoded = built.encode("ab ab<|tool_response>")
    assert encoded.tokens == ["<bos>", "ab", "▁a", "b", "<|tool_response>"]
    assert (built.decode(encoded.ids), tokenizer.end_tokens(metadata)) == ("ab ab", [1, 2])


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("Q6_K", ["m-Q6_K.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("m-Q6_K_L.gguf", ["m-Q6_K_L.gguf"]),
        ("Q8_0", ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]),
        ("Q4_K", None),
    ],
)
def test_a_tag_names_one_model(tag, expected):
    names = ["m-Q4_K_M.gguf", "m-Q6_K.gguf", "m-Q6_K_L.gguf", "m.f16.gguf", "m.bf16.gguf"]
    names += ["mmproj-F16.gguf", "Q8_0/m-00002-of-00002.gguf", "README.md"]
    if expected:
        assert gguf_names.choose(names, tag) == expected
    else:
        with pytest.raises(FileNotFoundError, match=r"0 of its GGUF files match Q4_K; it has .*Q6"):
            gguf_names.choose(names, tag)


async def test_a_seed_gives_the_same_text_with_any_draft_and_in_a_crowd(cluster, model, file):
    target, request = await cluster.target(f"{file.parent}:q8_0"), {"prompt": "the fox", "seed": 4}
    request |= {"max_tokens": 40, "ignore_eos": True}
    expected = (await (await cluster.orchestrator([target])).generate(**request)).token_ids
    for draft in (str(file), model(noise=0.1, **WIDE)):
        client = await cluster.orchestrator([target], [await cluster.draft(draft)])
        replies = await asyncio.gather(*(client.generate(**request, gamma=g) for g in (1, 3, 6)))
        assert [reply.token_ids for reply in replies] == [expected] * 3
        assert all(reply.num_accepted_draft_tokens > 10 for reply in replies)
