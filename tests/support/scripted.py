"""A target whose logits a test chooses, behind the real engine and service."""

import torch


def script(node, logits_after):
    """Replace a service's logits with `logits_after(tokens)`: a dict of token to logit."""
    runner = node.service.runner
    prepare = runner.prepare

    def scripted(spans, tokens):
        logits = prepare(spans, tokens)().fill_(-torch.inf)
        rows = iter(logits)
        for sequence, _, outputs in spans:
            for node in range(len(sequence.tree) - outputs, len(sequence.tree)):
                row = next(rows)
                for token, logit in logits_after(
                    sequence.tokens + sequence.tree.path(node)
                ).items():
                    row[token] = logit
        return logits

    runner.prepare = lambda spans, tokens=None: lambda: scripted(spans, tokens)


def recite(node, prompt, output):
    """Make a service say `output` after `prompt`, and then its last token for ever."""
    script(node, lambda tokens: {output[min(len(tokens) - len(prompt), len(output) - 1)]: 0.0})
