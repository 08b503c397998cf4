"""The first two promises, through real services: the target's distribution, and a seed's text."""

import asyncio
import itertools
import random
from collections import Counter

import pytest
import scipy.stats
import torch
import transformers

import draft_service.main
from specserve import v1
from specserve.protocol import rules
from specserve.protocol.decoding import RULES
from tests.support import tiny
from tests.support.heads import RandomHead

PROMPT = [5, 40, 41, 42, 7, 40, 41, 42, 9, 40]


@pytest.mark.parametrize("family", tiny.FAMILIES)
async def test_greedy_ids_equal_transformers(cluster, model, family):
    client = await cluster.serve(model(family), model(family, noise=0.08))
    expected = tiny.reference_greedy(model(family), PROMPT, 40)
    for rule, gamma in itertools.product(RULES, [None, 0, 3]):
        response = await client.generate(
            token_ids=PROMPT, max_tokens=40, temperature=0, ignore_eos=True, rule=rule, gamma=gamma
        )
        assert response.token_ids == expected
        assert not gamma or response.num_accepted_draft_tokens > 0
    await cluster.wait_until_empty()


async def test_a_seed_fixes_the_text(cluster, model):
    target = await cluster.target(model(dtype=torch.bfloat16))
    drafts = [model(noise=0.1), model("gpt2"), "lookup"]
    clients = [await cluster.orchestrator([target], [await cluster.draft(d)]) for d in drafts]
    settings = [
        {"temperature": 0.7, "seed": 0},
        {"temperature": 1.2, "top_p": 0.8, "top_k": 50, "seed": 2**64 - 1},
        {
            "temperature": 0.3,
            "min_p": 0.1,
            "seed": 3,
            "frequency_penalty": 0.4,
            "repetition_penalty": 1.2,
        },
        {"temperature": 0},
    ]
    requests = [
        {"token_ids": PROMPT * (1 + 6 * index), "max_tokens": 30 + index, "ignore_eos": True}
        | sampling
        for index, sampling in enumerate(settings)
    ]
    plain = await cluster.orchestrator([target])
    alone = [(await plain.generate(**request)).token_ids for request in requests]

    cases = list(itertools.product(clients, [None, 0, 1, 4, 11], range(len(requests))))
    together = await asyncio.gather(*(c.generate(**requests[i], gamma=g) for c, g, i in cases))
    assert [response.token_ids for response in together] == [alone[i] for _, _, i in cases]
    assert sum(response.num_accepted_draft_tokens for response in together) > 100
    other_seed = await plain.generate(**requests[0] | {"seed": 1})
    assert other_seed.token_ids != alone[0]
    await cluster.wait_until_empty()


class NonsenseDraft:
    def __init__(self):
        self.rng = random.Random(0)

    async def Propose(self, request, caller):
        rng, count = self.rng, self.rng.choice([0, 1, 3, 20, 70])
        tokens = [rng.randrange(rng.choice([320] * 30 + [2**32])) for _ in range(count)]
        parents = [rng.randint(-1, node - (rng.random() > 0.03)) for node in range(count)]
        chances = [rng.choice([1, -5, float("nan")]) for _ in range(count)]
        proposal = v1.Proposal(tokens=tokens, parents=parents, probabilities=chances)
        times = {
            name: rng.choice([0, -1, float("nan"), float("inf")])
            for name in ("total_ms", "catch_up_ms")
        }
        return v1.ProposeResponse(proposal=proposal, **times)

    async def Release(self, request, caller):
        return v1.ReleaseResponse()

    async def Info(self, request, caller):
        return v1.ModelInfoResponse(model="nonsense", context_length=512)


async def test_a_nonsense_draft_changes_nothing(cluster, model):
    draft = await cluster.fake(draft_service.main, NonsenseDraft())
    client = await cluster.orchestrator([await cluster.target(model())], [draft])
    request = {"token_ids": PROMPT, "max_tokens": 150, "seed": 4, "ignore_eos": True}
    expected = await client.generate(**request, gamma=0)
    for gamma in (None, 30):
        response = await client.generate(**request, gamma=gamma)
        assert response.token_ids == expected.token_ids
        assert 0 <= response.timings.rpc_ms < response.timings.total_ms
    assert response.num_draft_tokens > 0


SMALL_VOCABULARY, LENGTH, SAMPLES = 5, 3, 1500
SMALL_PROMPT = [2, 3, 4, 2, 0, 3, 2]


@pytest.fixture(scope="module")
def small_pair(model):
    tokenizer = tiny.word_tokenizer(SMALL_VOCABULARY)
    return model(tokenizer=tokenizer), model(tokenizer=tokenizer, noise=0.4)


def exact_distribution(
    folder, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0
):
    """The probability of every output, by transformers' own logits processors."""
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or SMALL_VOCABULARY),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    outputs = {(): 1.0}
    for _ in range(LENGTH):
        longer = {}
        for output, probability in outputs.items():
            tokens = [*SMALL_PROMPT, *output]
            logits = steps(torch.tensor([tokens]), tiny.reference_logits(folder, tokens)[-1:])
            for token, p in enumerate(logits[0].double().softmax(0).tolist()):
                if p > 0:
                    longer[(*output, token)] = probability * p
        outputs = longer
    return outputs


async def chi_square_p_value(client, expected, **options):
    responses = []
    for start in range(0, SAMPLES, 100):
        request = {"token_ids": SMALL_PROMPT, "max_tokens": LENGTH, "ignore_eos": True} | options
        seeds = range(start, start + 100)
        responses += await asyncio.gather(*(client.generate(**request, seed=s) for s in seeds))
    origins = Counter(origin for response in responses for origin in response.origins)
    assert min(origins[v1.ORIGIN_DRAFT], origins[v1.ORIGIN_CORRECTION]) > 50
    counts = Counter(tuple(response.token_ids) for response in responses)
    assert counts.keys() <= expected.keys()

    bins, seen, due = [], 0, 0.0
    for output in sorted(expected, key=expected.get):  # pool the rare outputs
        seen, due = seen + counts[output], due + expected[output] * SAMPLES
        if due >= 8:
            bins.append((seen, due))
            seen, due = 0, 0.0
    return scipy.stats.chisquare(*zip(*bins, strict=True)).pvalue


FILTERED = {"temperature": 1.5, "top_k": 4, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.3}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("use_lookup", "sampling"), [(False, {}), (False, FILTERED), (True, {})])
async def test_samples_follow_the_targets_distribution(
    cluster, small_pair, rule, use_lookup, sampling
):
    target, draft = small_pair
    client = await cluster.serve(target, "lookup" if use_lookup else draft)
    expected = exact_distribution(target, **sampling)
    assert await chi_square_p_value(client, expected, rule=rule, gamma=2, **sampling) > 0.001


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "translator"])
async def test_other_kinds_of_draft_keep_the_distribution(
    cluster, model, tmp_path, monkeypatch, kind
):
    """Under p/q. A head's first round is plain, so the outputs are longer."""
    monkeypatch.setattr(f"{__name__}.LENGTH", 4)
    target = model(tokenizer=tiny.word_tokenizer(SMALL_VOCABULARY), num_hidden_layers=6)
    if kind == "translator":
        words = {word: at for at, word in enumerate(("<s>", "</s>", "w4", "w2", "w3"))}
        other = tiny.word_tokenizer(SMALL_VOCABULARY)
        other.model = type(other.model)(words, "<s>")
        draft = await cluster.draft(model(tokenizer=other))
    else:
        draft = await cluster.draft(RandomHead(tmp_path, target, kind).folder, target=target)
    client = await cluster.orchestrator([await cluster.target(target)], [draft])
    expected = exact_distribution(target)
    assert await chi_square_p_value(client, expected, rule="deepmind", gamma=2) > 0.001


@pytest.mark.parametrize("rule", RULES)
async def test_that_test_catches_a_biased_rule(cluster, small_pair, monkeypatch, rule):
    def lenient(tree, acceptance, corrections, r):
        hits = (float(token == pick) for token, pick in zip(tree.tokens, corrections, strict=False))
        values = hits if rule == "coupled" else acceptance
        return honest(tree, [0.3 + 0.7 * value for value in values], corrections, r)

    honest = rules.deepmind
    monkeypatch.setattr(rules, rule, lenient)
    client = await cluster.serve(*small_pair)
    expected = exact_distribution(small_pair[0])
    assert await chi_square_p_value(client, expected, rule=rule, gamma=2) < 1e-6


@pytest.mark.real
@pytest.mark.long
async def test_greedy_ids_equal_transformers_on_a_real_model(cluster):
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    target = await cluster.target(name, dtype="float32", threads=2, cache_gb=0.2)
    draft = await cluster.draft("HuggingFaceTB/SmolLM2-135M-Instruct", threads=2)
    client = await cluster.orchestrator([target], [draft])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    messages = [{"role": "user", "content": "Why is the sky blue? Réponds en français."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = tiny.reference_greedy(name, prompt, 48, eos_token_id=tokenizer.eos_token_id)
    for rule in RULES:
        # A planned gamma may rightly be 0 on a busy machine.
        settings = {"max_tokens": 48, "temperature": 0, "rule": rule, "gamma": 3}
        response = await client.generate(messages=messages, **settings)
        assert response.usage.prompt_tokens == len(prompt)
        assert response.token_ids == expected
        assert response.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert response.num_accepted_draft_tokens > 0
    tiny.reference.cache_clear()
