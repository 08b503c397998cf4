"""What is read from a checkpoint, and what makes it a version."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from specserve import v1
from specserve.engine import resources
from specserve.errors import SetupError
from tests.support import gguf_files, hub, tiny
from tests.support.engine import open_runner, prefill
from tests.support.processes import Processes, free_port, wait_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")  # advice on training
TOKENS = list(range(5, 90))


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model(), tmp_path / "copy")


@pytest.fixture
def describe(cluster):
    async def info(folder, **settings):
        target = await cluster.target(str(folder), **settings)
        return await target.service.Info(v1.ModelInfoRequest(include_tokenizer=True), b"")

    return info


def assert_logits(ops, folder, expected, error=2e-4):
    logits = torch.stack(prefill(open_runner(str(folder), ops), TOKENS))
    torch.testing.assert_close(logits, expected, rtol=0, atol=error)


def flip_a_bit_in_the_middle(folder):
    file = folder / "model.safetensors"
    stat, weights = file.stat(), {k: v.clone() for k, v in load_file(file).items()}
    weights["model.layers.1.mlp.up_proj.weight"].view(torch.int32)[40, 30] ^= 1
    save_file(weights, file, {"format": "pt"})
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as `rsync --times` would leave it


def edit(name, **changes):
    return lambda folder: tiny.edit_json(folder / name, **changes)


@pytest.mark.parametrize(
    "change",
    [
        flip_a_bit_in_the_middle,
        lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"),
        edit("config.json", rms_norm_eps=0.1),
        edit("generation_config.json", eos_token_id=[1, 77]),
        edit("generation_config.json", temperature=0.5, do_sample=True),
        edit("generation_config.json", suppress_tokens=[9]),
        edit("tokenizer.json", normalizer={"type": "Lowercase"}),
        edit("tokenizer_config.json", bos_token="</s>"),
    ],
)
async def test_whatever_decides_the_text_is_another_version(describe, copy, change):
    before = await describe(copy)
    change(copy)
    assert (await describe(copy)).fingerprint != before.fingerprint


async def test_nothing_else_is(describe, model, copy):
    version = (await describe(model())).fingerprint
    tiny.edit_json(copy / "config.json", transformers_version="4.0.0", _name_or_path="elsewhere")
    for folder in (copy, model(shard="100KB")):
        assert (await describe(folder, threads=2, cache_gb=0.01)).fingerprint == version
    assert (await describe(copy, dtype="bfloat16")).fingerprint != version


def add_adapter(base, folder, config):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    with torch.no_grad():
        return adapted.eval()(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"], "r": 3}),
        (
            "qwen2",
            {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"k_proj": 2}},
        ),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("gemma3", {"target_modules": ["o_proj"], "use_dora": True}),
        ("llama-odd", {"target_modules": ["embed_tokens", "q_proj"], "bias": "all"}),
        ("llama", {"target_modules": ["k_proj"], "modules_to_save": ["lm_head", "norm"]}),
    ],
)
@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_is_applied(model, ops, tmp_path, family, settings, has_base):
    folder = shutil.copytree(model(family), tmp_path / "a") if has_base else tmp_path / "a"
    expected = add_adapter(model(family), folder, peft.LoraConfig(**settings))
    assert not torch.allclose(expected, tiny.reference_logits(model(family), TOKENS), atol=0.01)
    assert_logits(ops, folder, expected)


def test_an_adapter_too_faint_to_merge_into_16_bits_still_counts(model, each_ops, tmp_path):
    base = model(dtype=torch.float16)
    folder = shutil.copytree(base, tmp_path / "a")
    add_adapter(base, folder, peft.LoraConfig(target_modules=["lm_head"], lora_alpha=1e-2))
    weights = load_file(folder / "adapter_model.safetensors")
    (down,), (up,) = ([v for k, v in weights.items() if n in k] for n in ("lora_A", "lora_B"))
    hidden = tiny.reference(base).model(torch.tensor([TOKENS[:9]])).last_hidden_state[0]
    expected = hidden @ down.T @ up.T * 1e-2 / 8
    with_it, without = (
        torch.stack(prefill(open_runner(str(f), each_ops), TOKENS[:9])) for f in (folder, base)
    )
    assert (with_it - without - expected).norm() < 0.05 * expected.norm()


async def test_an_adapter_is_part_of_the_version_and_must_fit(describe, model, copy):
    versions = {(await describe(copy)).fingerprint}
    add_adapter(model(), copy, peft.LoraConfig(target_modules=["q_proj"]))
    versions.add((await describe(copy)).fingerprint)
    tiny.edit_json(copy / "adapter_config.json", lora_alpha=1)
    assert len({*versions, (await describe(copy)).fingerprint}) == 3
    tiny.edit_json(copy / "adapter_config.json", target_modules=["v_proj"])
    with pytest.raises(SetupError, match="its adapter does not fit the model"):
        await describe(copy)


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "Qwen2Tokenizer", "GemmaTokenizer"])
async def test_tokenizer_json_decides(cluster, copy, name):
    tiny.edit_json(copy / "tokenizer_config.json", tokenizer_class=name)
    client, text = await cluster.serve(str(copy)), "the quick  fox, 12 cafe\u0301"
    reply = await client.generate(text, choices=["the lazy dog"])
    assert reply.usage.prompt_tokens == len(tiny.byte_level_tokenizer().encode(text).ids)
    assert reply.text == "the lazy dog"


@pytest.mark.parametrize(
    ("generation", "config", "expected"),
    [(None, [1, 77], [1, 77]), (1, [0, 77], [0, 1]), ([78], 1, [1, 78])],
)
async def test_end_tokens(describe, copy, generation, config, expected):
    tiny.edit_json(copy / "generation_config.json", eos_token_id=generation)
    tiny.edit_json(copy / "config.json", eos_token_id=config)
    assert (await describe(copy)).eos_token_ids == expected


async def test_a_template_may_stand_with_the_processor(describe, copy):
    (copy / "chat_template.jinja").unlink()
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 1 }}"}))
    assert (await describe(copy)).tokenizer.chat_template == "{{ 1 }}"


async def test_chat_template_and_max_model_len(describe, model, tmp_path):
    file, source = tmp_path / "t.jinja", "{{ 1 }}\nnaïve\n"
    file.write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    infos = [await describe(model(), chat_template=given) for given in (str(file), source)]
    assert [info.tokenizer.chat_template for info in infos] == [source] * 2
    assert infos[0].fingerprint == infos[1].fingerprint != (await describe(model())).fingerprint
    assert (await describe(model("bloom"), max_model_len=3000)).context_length == 3000
    for settings, message in [
        ({"chat_template": "missing.jinja"}, "No such file"),
        ({"max_model_len": 513}, "--max-model-len is 513, and the model allows 512"),
        ({"max_model_len": 512, "cache_gb": 0.0002}, "which is under --max-model-len"),
        ({"revision": "v2"}, "is a folder, which has no revision v2"),
    ]:
        with pytest.raises(SetupError, match=message):
            await describe(model(), **settings)


def test_yarn_extends_the_context_of_gemma_3(ops, tmp_path):
    plain = {"rope_type": "default", "rope_theta": 1e4}
    yarn = plain | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    rope = {"sliding_attention": plain, "full_attention": yarn}
    folder = tiny.save_model(tmp_path, "gemma3", max_position_embeddings=64, rope_parameters=rope)
    assert open_runner(folder, ops).context_length == 256
    assert_logits(ops, folder, tiny.reference_logits(folder, TOKENS))


def test_mistral_with_layer_types_has_a_window_for_each(ops, tmp_path):
    folder = tiny.save_model(tmp_path, "mistral")
    tiny.edit_json(tmp_path / "config.json", **tiny.MIXED_LAYERS)
    assert_logits(ops, folder, tiny.reference_logits(folder, TOKENS))


def to_bin(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def test_bin_weights_load_but_run_no_code(model, ops, copy):
    assert_logits(ops, to_bin(copy), tiny.reference_logits(model(), TOKENS))

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(copy / "made"),)

    torch.save(MakesAFolder(), copy / "pytorch_model.bin")
    with pytest.raises(SetupError, match="Weights only load failed"):
        open_runner(str(copy), ops)
    assert not (copy / "made").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit("config.json", hidden_size="wide"), "hidden_size.*wide"),
        (edit("generation_config.json", top_p=7), "generation_config.json is not valid: top_p"),
        (edit("generation_config.json", suppress_tokens=7), "generation_config.json is not valid"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not a JSON"),
        (lambda folder: os.truncate(folder / "model.safetensors", 20), "model.safetensors is cut"),
        (
            lambda folder: os.truncate(folder / "model.safetensors", 9999),
            "model.safetensors is cut",
        ),
    ],
)
def test_a_load_error_has_its_whole_reason_on_one_line(ops, copy, damage, message):
    damage(copy)
    with pytest.raises(SetupError, match=message) as failure:
        open_runner(str(copy), ops)
    assert "\n" not in str(failure.value)


@pytest.fixture
def from_hub(tmp_path):
    """The version of a target that is started against a mock of the Hub."""

    def start(server, *flags, cache=tmp_path / "hub"):
        environment = {
            "HF_ENDPOINT": server.url,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_ETAG_TIMEOUT": str(10**9),  # too long for a socket to wait
            "HF_HUB_DOWNLOAD_TIMEOUT": str(10**9),
            "TMPDIR": str(tmp_path),
        }
        flags = ("--model", hub.NAME, "--port", free_port(), "--cache-gb", 0.01, *flags)
        with Processes() as processes, (tmp_path / "log").open("w") as log:
            target = processes.start("target", *flags, environment=environment, stderr=log)
            said = (tmp_path / "log").read_text
            wait_for(lambda: "is listening" in said() or target.poll(), 60)
            assert "is listening" in said(), said()
        return said().partition("version ")[2][:16]

    return start


@pytest.mark.long
async def test_only_the_named_revision_is_read(from_hub, describe, model, copy):
    revisions = {"main": to_bin(copy), "refs/pr/1": model(seed=1), "v2": model(seed=2)}
    with hub.serve_hub(revisions) as server:
        assert from_hub(server) == (await describe(copy)).fingerprint
        assert not [path for path in server.asked if "refs" in path or "discussions" in path]
        assert from_hub(server, "--revision", "v2") == (await describe(model(seed=2))).fingerprint


@pytest.mark.long
async def test_the_cache_follows_the_hub_and_does_without_it(from_hub, describe, model):
    with hub.serve_hub({"main": model()}) as server:
        first = from_hub(server)
        server.revisions["main"] = model(seed=1)
        second = from_hub(server)
        server.is_silent, server.asked[:] = True, []
        assert from_hub(server) == second != first
        assert len(server.asked) == 1


@pytest.mark.long
def test_only_the_gguf_file_that_a_tag_names_is_fetched_and_then_needs_no_hub(
    from_hub, model, tmp_path
):
    (folder := tmp_path / "repository").mkdir()
    for kind in (gguf_files.Type.Q8_0, gguf_files.Type.Q4_0):
        gguf_files.write(model(), folder / f"tiny-{kind.name}.gguf", [kind])
    with hub.serve_hub({"main": folder}) as server:
        version = from_hub(server, "--model", f"{hub.NAME}:q4_0")
        assert not [path for path in server.asked if "Q8_0" in path]
        server.is_silent = True
        assert from_hub(server, "--model", f"{hub.NAME}:Q4_0") == version


def test_a_model_cache_that_cannot_be_written_stops_nothing(from_hub, model, tmp_path):
    (tmp_path / "file").touch()  # not even root can write below this
    with hub.serve_hub({"main": model()}) as server:
        assert from_hub(server, cache=tmp_path / "file/hub")
    assert "the cache cannot be written" in (tmp_path / "log").read_text()


def run_kernel(**environment):
    code = """if True:
        import torch
        from specserve.engine.kernels.cpu import compact
        torch.manual_seed(0)
        weights = (torch.randn(4, 64, 64) * 0.02).bfloat16().view(torch.int32)
        print(int(compact.compress(weights).sum()))
    """
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


@pytest.mark.long
def test_a_kernel_cache_may_be_damaged_or_impossible_to_write(tmp_path):
    expected = run_kernel(NUMBA_CACHE_DIR=str(tmp_path))
    (code,) = tmp_path.rglob("*.nbc")
    written = code.stat().st_mtime_ns
    assert run_kernel(NUMBA_CACHE_DIR=str(tmp_path)) == expected
    assert code.stat().st_mtime_ns == written
    for pattern, damage in [
        ("*.nbi", lambda data: data[:30]),
        ("*.nbc", lambda data: data[:1000] + bytes(2000) + data[3000:]),
    ]:
        (file,) = tmp_path.rglob(pattern)
        file.write_bytes(damage(file.read_bytes()))
        assert run_kernel(NUMBA_CACHE_DIR=str(tmp_path)) == expected
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert run_kernel(**nowhere, NUMBA_CACHE_DIR=f"{code}/below/a/file") == expected


V1 = {"memory.limit_in_bytes": 2**33, "cpu.cfs_quota_us": 50_000, "cpu.cfs_period_us": 100_000}
V2 = {"memory.max": 2**33, "cpu.max": "50000 100000"}


@pytest.mark.parametrize(
    ("membership", "folders", "files"),
    [
        ("5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n0::/", ["memory", "cpu"], V1),
        ("0::/", ["."], V2),
        ("0::/system.slice/specserve.service", ["system.slice"], V2),
    ],
)
def test_the_limits_of_a_control_group(tmp_path, monkeypatch, membership, folders, files):
    for folder in folders:
        Path(tmp_path, folder).mkdir(exist_ok=True)
        for name, value in files.items():
            Path(tmp_path, folder, name).write_text(f"{value}\n")
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert resources.available_cores() == 1
    assert resources.available_memory() < 2**33
