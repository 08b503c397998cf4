"""Whatever is captured could be a CUDA graph, and the recorder would notice if it could not."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

from specserve.engine.cache.storage import Sizes
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.executor import Executor
from specserve.engine.kernels.ops import Filters, Ranking
from specserve.engine.kernels.specs import Attention
from specserve.engine.loader import load_share, trial
from specserve.engine.models import families
from specserve.engine.parallel.ranks import Ranks
from specserve.engine.settings import ModelSettings
from tests.support import gguf_files, tiny
from tests.support.engine import open_runner
from tests.support.recorder import GraphFault, RecordingOps

_ROPE = {"rope_theta": 1e4, "factor": 3.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@torch.inference_mode()
def assert_a_pass_is_one_graph(folder, file=None):
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    ops = RecordingOps(graphs_allocate=not families.find(config))
    with mock.patch.object(trial, "compare"):  # which needs kernels that run
        executor = open_runner(file or folder, ops).executor
    shape, logits = ops.shapes[1], executor.logits[: ops.shapes[1].outputs]
    ops.counts.clear()
    replay = executor.prepare(shape, np.full_like(executor.steps.padding(shape), 7))
    logits.fill_(torch.nan)
    del ops.counts["uploads"]
    with ops.watching():
        replay()
    assert ops.counts == {"captures": 1, "launches": 1}
    assert logits.isfinite().all()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_pass_of_every_family_is_one_graph(model, family):
    assert_a_pass_is_one_graph(model(family))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_moe"])
@pytest.mark.parametrize("index", [0, 1])
@torch.inference_mode()
def test_a_ranks_pass_is_one_graph_with_two_sums_in_each_layer(model, family, index):
    ops, ranks, group = RecordingOps(), Ranks(index, 2), mock.Mock()
    vars(ranks)["_group"] = group
    share = load_share(ModelSettings(model(family)), ops, Checkpoint(Path(model(family))), ranks)
    executor = Executor(share, ops, Sizes(2, states=len(share.recurrences)))
    executor.record(shape := ops.shapes[1])
    ops.counts.clear()
    group.reset_mock()
    with ops.watching():
        executor.run(shape, executor.steps.padding(shape))
    assert ops.counts == {"uploads": 1, "launches": 1}
    layers = len(share.attention) + len(share.recurrences)
    assert (group.broadcast.call_count, group.allreduce.call_count) == (1, 2 * layers)


@pytest.mark.parametrize(
    ("family", "rope"), [("olmo2", _ROPE | {"rope_type": "dynamic"}), ("phi3", _ROPE | _LONGROPE)]
)
def test_rope_that_follows_the_length_does_not_wait_for_it(tmp_path, family, rope):
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 170}
    assert_a_pass_is_one_graph(tiny.save_model(tmp_path, family, **settings))


def test_gemma_with_a_vision_tower_is_one_graph(model, tmp_path):
    text = transformers.AutoConfig.from_pretrained(model("gemma3")).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(model("gemma3")).save_pretrained(tmp_path)
    assert_a_pass_is_one_graph(tmp_path)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_in_16_bits_allocates_nothing(tmp_path):
    folder = tiny.save_model(tmp_path, dtype=torch.bfloat16, attention_bias=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "lm_head"]))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    assert_a_pass_is_one_graph(folder)


def test_quantised_weights_of_several_kinds_allocate_nothing(model, tmp_path):
    kinds = [gguf_files.Type[name] for name in ("Q6_K", "Q4_K", "F16", "Q8_0", "Q5_1")]
    source = model(**gguf_files.WIDE, tie_word_embeddings=True)
    gguf_files.write(source, tmp_path / "m.gguf", kinds)
    assert_a_pass_is_one_graph(source, tmp_path / "m.gguf")


@pytest.mark.parametrize("count", [1, 8, 64])
def test_ranking_is_one_graph(count):
    ops = RecordingOps()
    for rows in ops.ranking_rows:
        logits = torch.zeros(rows, 5000)
        filters = Filters(torch.ones(rows, 4), torch.zeros(rows, dtype=torch.int64))
        floats = (torch.ones(rows, width) for width in (count, count, 3))
        out = Ranking(torch.ones(rows, count, dtype=torch.int64), *floats)
        ops.capture(lambda given=(logits, filters, out): ops.rank(*given), ops.device)()
        assert not any(tensor.any() for tensor in out)
    assert ops.counts == {"captures": 3, "launches": 3}


def test_moves_and_masks_cost_the_same_at_any_size():
    ops = RecordingOps()
    layers = [Attention(layer, ops.device, 2, 2, 16, 1.0) for layer in range(32)]
    cache, logits = ops.cache(layers, 4, torch.float32), torch.zeros(64, 320)
    rows, bits = torch.arange(64), torch.zeros((64, 10), dtype=torch.int32)
    ops.counts.clear()
    with ops.watching():
        cache.move(np.arange(200).reshape(2, 100))
        ops.mask(logits, rows, bits)
    assert ops.counts == {"launches": 2, "uploads": 1}


@pytest.mark.parametrize("in_inference", [False, True])
@pytest.mark.parametrize(
    ("fault", "planted"),
    [
        ("host sync", lambda ops, x, _: x[0, 0].item()),
        ("host sync", lambda ops, x, _: bool(x[0, 0])),
        ("host sync", lambda ops, x, _: x.tolist()),
        ("host sync", lambda ops, x, _: x.cpu()),
        ("host sync", lambda ops, x, _: x.to("cpu")),
        ("host sync", lambda ops, x, _: x.nonzero()),
        ("host sync", lambda ops, x, _: x[x > 0]),
        ("host sync", lambda ops, x, _: x[[1, 0]]),
        ("host sync", lambda ops, x, _: torch.tensor(2.0, device=x.device)),
        ("an upload", lambda ops, x, _: ops.upload(np.ones((2, 4), np.float32), x)),
        ("a download", lambda ops, x, _: ops.download([x])),
        ("changed address", lambda ops, x, now: x.copy_(now["source"])),
        ("changed address", lambda ops, x, now: ops.rms_norm(now["source"], x[0], 0.1, x)),
        ("changed address or argument", lambda ops, x, now: x.mul_(now["scale"])),
    ],
)
def test_the_recorder_catches(fault, planted, in_inference):
    ops, now = RecordingOps(graphs_allocate=True), {"source": torch.ones(2, 4), "scale": 1}
    x = torch.ones(2, 4)
    with torch.inference_mode(in_inference), pytest.raises(GraphFault, match=fault):
        replay = ops.capture(lambda: planted(ops, x, now), ops.device)
        now |= {"source": torch.ones(2, 4), "scale": 2}
        replay()
    assert len(ops.faults) == 1


@pytest.mark.parametrize(
    "planted", [lambda x: x + 1, lambda x: x.new_empty(3), lambda x: x.T.reshape(-1)]
)
def test_the_recorder_catches_an_allocation_where_there_is_no_pool(planted):
    x = torch.ones(2, 4)
    RecordingOps(graphs_allocate=True).capture(lambda: planted(x), x.device)()
    with pytest.raises(GraphFault, match="an allocation"):
        RecordingOps().capture(lambda: planted(x), x.device)


def test_the_recorder_gives_ranking_no_pool(monkeypatch):
    ops, x = RecordingOps(graphs_allocate=True), torch.ones(2, 4)
    monkeypatch.setattr(ops, "_scratch", lambda *_: torch.empty(1))
    with pytest.raises(GraphFault, match="an allocation"):
        ops.capture(lambda: ops.rank(x, Filters(x, x), Ranking(x, x, x, x)), x.device)


def test_the_recorder_counts_in_the_threads_that_entered():
    ops, x = RecordingOps(), torch.ones(2, 4)

    @torch.inference_mode()
    def work():
        ops.upload(np.ones((2, 4), np.float32), x)
        replay = ops.capture(lambda: x.add_(1).mul_(2), x.device)
        replay()
        doubled = x.view(-1)[1:].float() * 2  # only the product is a launch
        ops.download([doubled, x])()
        x[0, 0].item()

    with ThreadPoolExecutor(1, initializer=ops.enter_thread) as thread:
        thread.submit(work).result()
        x.add_(1)
    expected = {"uploads": 1, "captures": 1, "launches": 2, "downloads": 2, "syncs": 2}
    assert ops.counts == expected
