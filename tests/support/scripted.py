"""A target whose logits a test chooses, behind the real engine and service."""

import torch

from tests.support.engine import path


def engine_of(node):
    return getattr(node.service, "engine", None) or node.service.proposer


def script(node, logits_after):
    """Replace a service's logits with `logits_after(tokens)`: a dict of token to logit."""
    engine = engine_of(node)
    sampler, sessions, logits = engine.sampler, engine.sessions, engine.runner.logits

    def scripted(job, spans, *rest):
        rows = iter(logits[: spans.outputs.sum()].fill_(-torch.inf))
        for slot, outputs in zip(spans.slots, spans.outputs, strict=True):
            record = sessions.records[slot]
            tokens = sessions.tokens[slot, : record["length"]].tolist()
            for node in range(record["nodes"] - outputs, record["nodes"]):
                chosen = logits_after(tokens + path(record, node))
                next(rows)[[*chosen]] = logits.new_tensor([*chosen.values()])
        return type(sampler).sample(sampler, job, spans, *rest)

    sampler.sample = scripted


def recite(node, prompt, output):
    """Make a service say `output` after `prompt`, and then its last token for ever."""
    script(node, lambda tokens: {output[min(len(tokens) - len(prompt), len(output) - 1)]: 0.0})
