"""A draft whose tokenizer is not the target's."""

import asyncio
import itertools
import random
import zlib

import numpy as np
import pytest
import tokenizers

from draft_service.translation.lexicon import Lexicon
from draft_service.translation.translator import Translator, likeliest_chain
from draft_service.trees.tables import CANDIDATE
from specserve import v1
from specserve.errors import InvalidRequest
from specserve.protocol.decoding import RULES
from tests.support import tiny
from tests.support.cluster import until

TEXT = f"{' '.join(tiny.CORPUS)}.\n\n<think>12345</s><s> the dog"
BYTES = tiny.with_tokens(tiny.byte_level_tokenizer(), ["<think>"])
PIECES = tiny.sentencepiece_tokenizer()


def merging(*words):
    """Byte-level, with these words as tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    settings = {"special_tokens": ["<s>", "</s>"], "show_progress": False}
    tokenizer.train_from_iterator(
        words, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, **settings)
    )
    return tokenizer


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES, merging(TEXT)])
def test_a_text_is_spelt_alike_however_its_bytes_arrive(tokenizer):
    lexicon, rng, data = Lexicon(tokenizer), random.Random(0), TEXT.encode()
    whole = lexicon.spell(data)
    assert lexicon.text(whole) == data and whole.count(tiny.EOS) == 1
    for _ in range(30):
        tokens, cuts = [], sorted(rng.sample(range(1, len(data)), 40))
        for start, end in itertools.pairwise([0, *cuts, len(data)]):
            keep, new = lexicon.extend(tokens, data[start:end])
            tokens[keep:] = new
            assert lexicon.text(tokens) == data[:end]
        assert tokens[:12] == whole[:12] and tokens.count(tiny.EOS) == 1


def test_draft_tokens_merge_into_the_target_s():
    draft, target = Lexicon(merging("the")), Lexicon(merging("then", " dog"))
    nodes = [(b"", -1, 1), (b"the", 0, 0.9), (b"n", 1, 0.6), (b" ", 2, 0.5), (b"</s>", 1, 0.1)]
    tree = np.zeros(len(nodes), CANDIDATE)
    tree["token"][1:] = [draft.spell(text)[0] for text, _, _ in nodes[1:]]
    _, tree["parent"], tree["chance"] = zip(*nodes, strict=True)
    paths = Translator(draft, target).tree(tree, {0: ()}, depth=5)
    named = {tuple(target.text([t]) for t in path): chance for path, chance in paths.items()}
    assert named[b"then",] == pytest.approx(0.5 + 0.1 * 0.88)
    assert named[b"then", b" "] == pytest.approx(0.5 * 0.88)
    assert [path[-1] for path in named].count(b"</s>") == 1
    assert [target.text(path) for path in likeliest_chain(paths)] == [b"then", b"then "]


async def test_the_text_is_the_target_s_under_each_rule(cluster, model):
    target = model(tokenizer=BYTES)
    client = await cluster.serve(target, model(tokenizer=PIECES))
    assert (await client.info()).draft_replicas == 1
    prompts = [BYTES.encode(text).ids for text in ("the", "日本語 " * 9, TEXT)]
    cases = list(itertools.product(prompts, RULES, [None, 4]))
    request = {"max_tokens": 50, "temperature": 0, "ignore_eos": True}
    replies = await asyncio.gather(
        *(client.generate(token_ids=p, rule=r, gamma=g, **request) for p, r, g in cases)
    )
    assert [r.token_ids for r in replies] == [
        tiny.reference_greedy(target, c[0], 50) for c in cases
    ]
    assert all(reply.num_draft_tokens for reply in replies[1::2])

    sampled = request | {"token_ids": prompts[2], "temperature": 1, "seed": 2}
    texts = [(await client.generate(**sampled, gamma=gamma)).token_ids for gamma in (0, 3, None)]
    assert texts[0] == texts[1] == texts[2]
    await cluster.wait_until_empty()


async def test_a_twin_of_the_target_agrees_with_it_even_when_sampling(cluster, model, tmp_path):
    """The same model with its tokens in another order, so only translation can go wrong."""
    tokenizer = tiny.word_tokenizer(12)
    target, order = model(tokenizer=tokenizer), [0, 1, *range(11, 1, -1)]
    twin = tiny.reference.__wrapped__(target)
    for weight in (twin.model.embed_tokens.weight, twin.lm_head.weight):
        weight.data = weight.data[order]
    words = {tokenizer.id_to_token(token): at for at, token in enumerate(order)}
    tokenizer = tiny.word_tokenizer(12)
    tokenizer.model = tokenizers.models.WordLevel(words, "<s>")
    tiny.save_model(tmp_path, tokenizer=tokenizer)
    twin.save_pretrained(tmp_path)

    draft = await cluster.draft(str(tmp_path), quantization="int8")
    client = await cluster.orchestrator([await cluster.target(target)], [draft])
    request = {"token_ids": [3, 4, 5], "max_tokens": 90, "ignore_eos": True, "gamma": 3, "seed": 1}
    for settings in ({"temperature": 0, "rule": "google"}, {"temperature": 1, "top_k": 8}):
        reply = await client.generate(**request, **settings)
        assert reply.num_accepted_draft_tokens > 0.8 * reply.num_draft_tokens > 40


async def test_a_draft_that_forgets_a_tokenizer_is_told_again(cluster, model, monkeypatch):
    monkeypatch.setattr("orchestrator.speculation.draft_calls._FULL_DRAFT_SECONDS", 0)
    monkeypatch.setattr("draft_service.proposers.translating._TOKENIZERS", 1)
    client = await cluster.serve(model(), model(tokenizer=PIECES))
    draft = cluster.nodes[0].service
    await draft.Introduce(
        v1.IntroduceRequest(tokenizer=zlib.compress(BYTES.to_str().encode())), b""
    )
    request = {"prompt": "the dog", "max_tokens": 5, "gamma": 2, "ignore_eos": True}
    await client.generate(**request)
    await until(lambda: cluster.front.fleet.drafts_for(cluster.front.fleet.catalog.elect("")))
    assert (await client.generate(**request)).num_draft_tokens
    with pytest.raises(InvalidRequest, match="tokenizer cannot be read"):
        await draft.Introduce(v1.IntroduceRequest(tokenizer=b"no"), b"")
