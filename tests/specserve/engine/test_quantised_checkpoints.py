"""Quantised safetensors, and quantising on request."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specserve.engine.checkpoint import Checkpoint
from specserve.engine.loader import formats
from specserve.engine.weights.quantised import Quantised
from specserve.errors import SetupError
from tests.support import tiny
from tests.support.engine import open_runner, prefill
from tests.support.quantised import dequantise

TOKENS = list(range(5, 75))
WIDE = {"hidden_size": 256, "intermediate_size": 384}


def relative_error(ops, folder, expected, **settings):
    actual = torch.stack(prefill(open_runner(folder, ops, **settings), TOKENS))
    wanted = expected(torch.tensor([TOKENS])).logits[0].detach()
    return (actual - wanted).norm() / wanted.norm()


def usual_error(ops, folder, expected, **settings):
    """The median row's, since rounding makes a few rows choose other experts."""
    actual = torch.stack(prefill(open_runner(folder, ops, **settings), TOKENS))
    wanted = expected(torch.tensor([TOKENS]), use_cache=False).logits[0]
    return ((actual - wanted).norm(dim=1) / wanted.norm(dim=1)).median()


def assert_reads_as(ops, folder, expected):
    with formats.opened(Checkpoint(Path(folder))) as (_, tensors):
        quantised = {name: t for name, t in tensors.items() if isinstance(t, Quantised)}
        assert len(quantised) >= 8
        for name, weight in quantised.items():
            torch.testing.assert_close(
                dequantise(weight), expected.state_dict()[name], rtol=0, atol=1e-7
            )
    assert relative_error(ops, folder, expected) < 0.04  # from int8 inputs; AVX2 reaches 0.035


def compress(source, folder, preset):
    """With compressed-tensors itself. Returns the model as it decompresses it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            sizes = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
            blocks = module.weight.unflatten(1, (sizes[1], -1)).unflatten(0, (sizes[0], -1))
            scale, zero = calculate_qparams(
                blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights
            )
            module.weight_scale.data = scale.view_as(module.weight_scale)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero.view_as(module.weight_zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, folder)
    save_file(copy.deepcopy(model.state_dict()), folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(source)
    plain.load_state_dict({name: model.state_dict()[name] for name in plain.state_dict()})
    return plain


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
)
def test_compressed_tensors(ops, model, tmp_path, preset):
    expected = compress(model(**WIDE), tmp_path / "m", preset)
    assert_reads_as(ops, tmp_path / "m", expected)


def test_fp8_with_a_scale_for_each_block(ops, model, tmp_path):
    expected, file = compress(model(**WIDE), tmp_path / "m", "FP8_BLOCK"), "m/model.safetensors"
    tensors = {
        k.replace("_scale", "_scale_inv"): v.clone() for k, v in load_file(tmp_path / file).items()
    }
    save_file(tensors, tmp_path / file)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tiny.edit_json(tmp_path / "m/config.json", quantization_config=settings)
    assert_reads_as(ops, tmp_path / "m", expected)


def test_mxfp4_experts(ops, model, tmp_path):
    torch.manual_seed(0)
    expected = transformers.AutoModelForCausalLM.from_pretrained(model("gpt_oss"))
    tensors = dict(expected.requires_grad_(False).state_dict())
    for name in [n for n in tensors if n.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = (weight := tensors.pop(name)).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    folder = shutil.copytree(model("gpt_oss"), tmp_path / "m")
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert usual_error(ops, folder, expected) < 0.04


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "qwen3_5_moe"])
def test_experts_that_are_stored_apart_in_fp8(ops, model, tmp_path, family):
    rounded, stored = (shutil.copytree(model(family), tmp_path / name) for name in "ab")
    tensors = {k: v.clone() for k, v in load_file(rounded / "model.safetensors").items()}
    codes = {n: (t * 64).to(torch.float8_e4m3fn) for n, t in tensors.items() if ".experts." in n}
    assert len(codes) >= 18
    scales = {f"{name}_scale": torch.tensor(1 / 64) for name in codes}
    save_file(
        tensors | {n: t.float() / 64 for n, t in codes.items()}, rounded / "model.safetensors"
    )
    save_file(tensors | codes | scales, stored / "model.safetensors")
    tiny.edit_json(stored / "config.json", quantization_config={"quant_method": "fp8"})
    assert relative_error(ops, stored, tiny.reference(rounded)) < 1e-4


@pytest.mark.parametrize("family", [*tiny.RECENT, "granitemoe"])
def test_recent_families_can_be_quantised_on_request(ops, model, family):
    assert usual_error(ops, model(family), tiny.reference(model(family)), quantization="int8") < 0.1


def words(codes, bits, places=None):
    """Along the last dimension. `places` says which code each field of a word holds."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))[..., places or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def pack(source, folder, part="proj", **settings):
    """Random codes, laid out as GPTQ or AWQ. Returns the model that they stand for."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    tensors, bits, size = dict(model.state_dict()), settings["bits"], settings["group_size"]
    for name in [n.removesuffix(".weight") for n in tensors if n.endswith(f"{part}.weight")]:
        outputs, inputs = tensors.pop(f"{name}.weight").shape
        groups = torch.arange(inputs) // (inputs if size < 0 else size)
        codes = torch.randint(2**bits, (inputs, outputs))
        zeros = 2 ** (bits - 1) + torch.randint(-2, 2, (int(groups[-1]) + 1, outputs))
        zeros = torch.full_like(zeros, 2 ** (bits - 1)) if settings.get("sym") else zeros
        scales = ((1 + torch.rand(zeros.shape)) * 2 / 2**bits / inputs**0.5).half()
        groups = groups[torch.randperm(inputs)] if settings.get("desc_act") else groups
        model.get_submodule(name).weight.copy_(((codes - zeros[groups]) * scales[groups].float()).T)
        if settings["quant_method"] == "awq":
            places = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": words(codes, 4, places), "qzeros": words(zeros, 4, places)}
        else:
            stored = zeros if settings.get("checkpoint_format") == "gptq_v2" else zeros - 1
            parts = {"qweight": words(codes.T, bits).T.contiguous(), "qzeros": words(stored, bits)}
            parts |= {"g_idx": groups.int(), "bias": torch.zeros(outputs)}
        tensors |= {f"{name}.{leaf}": part for leaf, part in (parts | {"scales": scales}).items()}
    shutil.copytree(source, folder)
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return model


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", GPTQ | {"sym": True}),
        ("llama", GPTQ | {"desc_act": True, "group_size": 32}),
        ("llama", GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}),
        ("llama", GPTQ | {"group_size": 256}),  # the last group is short
        ("gemma2", GPTQ | {"desc_act": True}),
        ("qwen2", {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}),
    ],
)
def test_gptq_and_awq(ops, model, tmp_path, family, settings):
    expected = pack(model(family, **WIDE), tmp_path / "m", **settings)
    expected.set_attn_implementation("eager")
    assert_reads_as(ops, tmp_path / "m", expected)


@pytest.mark.parametrize(
    ("settings", "stated", "reason"),
    [
        (GPTQ, {"quant_method": "bitsandbytes"}, "quantised by bitsandbytes; supported are awq"),
        (GPTQ, {"checkpoint_format": "marlin"}, "laid out for another kernel"),
        (GPTQ, {"quant_method": "awq", "version": "gemv"}, "gemv of 4 bits"),
        (GPTQ, {"quant_method": "fp8"}, "lacks 14 weights"),
        (GPTQ | {"bits": 2}, {}, "2 bits; supported are 4 and 8"),
        (GPTQ | {"group_size": 16}, {}, "groups of 16 weights"),
    ],
)
def test_an_unsupported_checkpoint_is_told_why(ops, model, tmp_path, settings, stated, reason):
    pack(model(**WIDE), tmp_path / "m", **settings)
    tiny.edit_json(tmp_path / "m/config.json", quantization_config=settings | stated)
    with pytest.raises(SetupError, match=reason):
        open_runner(tmp_path / "m", ops)


def test_embeddings_that_no_kernel_can_read_are_refused(ops, model, tmp_path):
    pack(model(**WIDE), tmp_path / "m", "embed_tokens", **GPTQ)
    with pytest.raises(SetupError, match="its embeddings are quantised"):
        open_runner(tmp_path / "m", ops)


def test_a_checkpoint_that_is_cut_short_says_so(ops, model, tmp_path):
    pack(model(**WIDE), tmp_path / "m", **GPTQ)
    (file := tmp_path / "m/model.safetensors").write_bytes(file.read_bytes()[:-9])
    with pytest.raises(SetupError, match=r"model\.safetensors is cut short"):
        open_runner(tmp_path / "m", ops)


@pytest.mark.parametrize("family", ["llama", "llama-odd", "gpt2", "gemma3", "bloom"])
def test_quantising_on_request_is_as_close_as_its_bits_allow(ops, model, family):
    expected = transformers.AutoModelForCausalLM.from_pretrained(model(family))
    fine, rough = (
        relative_error(ops, model(family), expected, quantization=q) for q in ("int8", "int4")
    )
    if family == "llama-odd":  # no width is a whole number of groups
        assert fine == rough < 1e-4
    else:
        assert 1e-4 < fine < 0.05 < rough < 0.4


@pytest.mark.parametrize(
    "settings",
    [GPTQ | {"desc_act": True}, {"quant_method": "awq", "bits": 4, "group_size": 64}],
    ids=["gptq", "awq"],
)
async def test_a_seed_gives_one_text_with_any_draft(cluster, model, tmp_path, settings):
    pack(model("llama", **WIDE), folder := tmp_path / "m", **settings)
    client = await cluster.serve(str(folder), str(folder))
    request = {"prompt": "the fox", "seed": 1, "max_tokens": 40, "ignore_eos": True}
    plain, drafted = [await client.generate(**request, gamma=gamma) for gamma in (0, 5)]
    assert plain.token_ids == drafted.token_ids and drafted.mean_acceptance_length > 4


async def test_quantising_makes_another_version(cluster, model):
    targets = [await cluster.target(model(), quantization=q) for q in (None, "int8", "int4")]
    assert len({(await target.info()).fingerprint for target in targets}) == 3
