import pytest

from specserve.protocol import rules
from specserve.protocol.proposals import ROOT, Proposal

CHAIN, CORRECTIONS = Proposal([10, 11, 12], [ROOT, 0, 1]), [20, 21, 22, 23]


@pytest.mark.parametrize("rule", [rules.google, rules.deepmind])
@pytest.mark.parametrize(
    ("acceptance", "r", "expected"),
    [
        ([1, 1, 1], 0.999, ([0, 1, 2], 23)),
        ([1, 0.4, 1], 0.5, ([0], 21)),
        ([0.6, 0.6, 0.1], 0.5, ([0, 1], 22)),
        ([0, 1, 1], 0.0, ([], 20)),
    ],
)
def test_a_chain_is_cut_at_its_first_rejection(rule, acceptance, r, expected):
    assert rule(CHAIN, acceptance, CORRECTIONS, lambda _: r) == expected


def test_coupled_follows_the_targets_picks_down_a_tree():
    tree = Proposal([5, 6, 7, 7, 0], [ROOT, ROOT, 0, 1, 3])
    assert rules.coupled(tree, [], [6, 7, 7, 9, 0, 4], None) == ([1, 3, 4], 4)
    assert rules.coupled(tree, [], [7, 7, 7, 9, 0, 4], None) == ([], 7)
    assert rules.coupled(Proposal(), [], [0], None) == ([], 0)
