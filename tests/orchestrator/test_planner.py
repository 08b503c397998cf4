"""The planner's choices, on the machines of `simulation.py`."""

import itertools
import random
import statistics

import numpy as np
import pytest

from orchestrator.speculation.costs import PassCosts
from orchestrator.speculation.planner import Planner
from tests.support.simulation import (
    CROWDED,
    EXPERTS,
    FAR_DRAFT,
    GPU,
    ONE_GPU,
    QUANTISED,
    SMOOTH,
    STEPPED,
    Machine,
    Simulation,
    gpu_ms,
)


@pytest.mark.parametrize(
    ("machine", "load", "margin"),
    [
        (STEPPED, 1, 1.0),
        (SMOOTH, 1, 1.1),
        (SMOOTH, 4, 0.85),
        (EXPERTS, 1, 0.95),
        (GPU, 1, 1.1),
        (GPU, 16, 0.95),
        (ONE_GPU, 16, 0.85),
    ],
)
def test_planning_beats_the_best_fixed_gamma_alone_and_nears_it_under_load(machine, load, margin):
    work = {"load": load, "length": 1500 // min(load, 6), "prompt": 50}
    best_fixed = max(Simulation(machine).speedup(**work, gamma=gamma) for gamma in (2, 3, 5, 7))
    for noise in (0, 0.15):
        assert Simulation(machine, noise=noise).speedup(**work) > margin * best_fixed


def test_a_crowd_gets_small_trees_even_where_rows_are_free_to_the_device():
    simulation = Simulation(Machine(lambda rows: 10, 1.2, 0, 0.5, is_shared=False))
    assert simulation.speedup(load=32, length=300) > 1.5
    assert statistics.mean(simulation.sizes[-2000:-500]) < 10


def test_proposals_fill_a_step_of_the_cost():
    simulation = Simulation(STEPPED)
    simulation.speedup()
    settled = simulation.sizes[100:]
    assert settled.count(5) > 0.7 * len(settled)


@pytest.mark.parametrize("noise", [0, 0.15])
@pytest.mark.parametrize(
    ("machine", "load", "useless"),
    [
        (SMOOTH, 1, True),
        (STEPPED, 1, True),
        (EXPERTS, 1, True),
        (EXPERTS, 4, False),
        (GPU, 1, True),
        (GPU, 16, True),
        (SMOOTH, 32, False),
        (STEPPED, 12, False),
        (GPU, 256, False),
        (FAR_DRAFT, 1, False),
    ],
)
def test_speculation_that_does_not_pay_costs_under_five_percent(machine, load, useless, noise):
    simulation = Simulation(machine, useless, noise)
    assert simulation.speedup(load, length=1000 if load == 1 else 150, prompt=50) > 0.95


@pytest.mark.parametrize("machine", [STEPPED, SMOOTH, CROWDED, EXPERTS, GPU, ONE_GPU, FAR_DRAFT])
@pytest.mark.parametrize("useless", [True, False])
def test_not_even_a_first_request_or_burst_loses_five_percent(machine, useless):
    prompts = [(20, False), (50, True), (1000, False)]
    cases = itertools.product([1, 4, 16], [4, 16, 64], prompts, [False, True])
    for load, length, (prompt, cached), certain in cases:
        simulation = Simulation(machine, useless, noise=0.05, cached=cached)
        assert simulation.speedup(load, length, prompt, certain=certain) > 0.95


@pytest.mark.parametrize("seed", range(4))
def test_no_first_burst_of_any_size_loses_five_percent(seed):
    rng = random.Random(seed)
    for _ in range(50):
        machine = rng.choice([GPU, GPU, GPU, ONE_GPU, QUANTISED, QUANTISED, CROWDED, EXPERTS])
        load, length, prompt = (int(2 ** rng.uniform(*r)) for r in ((0, 6.5), (3, 6.5), (2, 8)))
        useless, cached, certain = (rng.random() < chance for chance in (0.2, 0.4, 0.7))
        simulation = Simulation(machine, useless, 0.05, rng.random(), cached)
        assert simulation.speedup(load, length, prompt, certain=certain) > 0.95


@pytest.mark.parametrize(("load", "length"), [(16, 12), (48, 8), (48, 24), (96, 64)])
def test_the_slowest_of_a_short_burst_loses_under_five_percent(load, length):
    for seed in range(8):
        simulation = Simulation(GPU, noise=0.05, seed=seed)
        assert simulation.speedup(load, length, prompt=20, certain=True) > 0.95


def test_a_prefill_is_not_taken_for_cheap_because_the_target_has_done_none():
    assert Simulation(QUANTISED, useless=True, cached=True).speedup(4, 66, 88, certain=True) > 0.95


@pytest.mark.parametrize(
    ("load", "length", "least"), [(3, 110, 1.4), (4, 54, 1.1), (48, 200, 1.05)]
)
def test_a_first_burst_does_not_waste_its_funds_on_bets_too_small_to_pay(load, length, least):
    for seed in range(8):
        assert Simulation(GPU, noise=0.05, seed=seed).speedup(load, length, prompt=20) > least


def test_a_first_request_gains_without_the_draft_computing_all_of_a_long_prompt():
    assert Simulation(CROWDED, cached=True).speedup(length=128, prompt=4000) > 1.3


def test_savings_are_not_spent_on_reading_long_prompts_for_short_answers():
    simulation = Simulation(CROWDED, cached=True)
    simulation.speedup(length=400)
    assert simulation.speedup(length=8, prompt=4000, requests=4) > 0.95


def test_a_long_prefill_leaves_enough_to_speculate_with():
    """Rows cost much beside a quantised target's pass, and so do the draft's."""
    quantised = Machine(lambda rows: max(22 + 0.6 * rows, 3.2 * rows), 2, 0.22, 1)
    simulation = Simulation(quantised)
    assert simulation.speedup(length=128, prompt=4000) > 1
    assert np.count_nonzero(simulation.sizes) > 0.8 * len(simulation.sizes)


def test_a_first_request_gains_from_a_far_draft_before_it_can_afford_to_wait_for_it():
    far = Machine(lambda rows: max(55 + 0.8 * rows, 7.2 * rows), 4, 0.13, 20, is_shared=False)
    assert statistics.mean(Simulation(far, seed=s).speedup(1, 16, 50) for s in range(8)) > 1.3


def test_one_stall_of_the_draft_does_not_stop_speculation():
    simulation = Simulation(GPU)
    usual = simulation.speedup(length=300)
    simulation.stall_ms = 2900
    simulation.speedup(length=10)
    assert simulation.speedup(length=300) > 0.8 * usual > 1.5


def test_only_quick_passes_share_a_call():
    planner = Planner()
    assert planner.plain_steps(1) == 1
    for rows, ms in ((1, 6), (64, 30), (256, 100)):
        planner.costs.observe(rows, ms)
    assert [planner.plain_steps(rows) for rows in (1, 64, 256)] == [4, 2, 1]


def test_a_prediction_is_cut_to_what_its_rows_are_worth():
    lengths = []
    for machine in (SMOOTH, GPU):
        planner = Planner()
        for rows in [*range(1, 40)] * 4:
            planner.costs.observe(rows, machine.verify_ms(rows))
        lengths.append([planner.best_chain(1, chance) for chance in (0.5, 0.9, 0.999)])
    (doubtful, fair, sure), on_a_gpu = lengths
    assert doubtful < fair <= 14 <= sure and on_a_gpu[1] > 25


def test_a_batch_is_split_only_where_the_target_would_wait_for_longer():
    planner = Planner()
    for rows in (1, 2, 128, 256):
        planner.costs.observe(rows, gpu_ms(rows))
    assert planner.should_split(256, away_ms=8)
    assert not planner.should_split(2, away_ms=1)


@pytest.mark.parametrize(("load", "least"), [(2, 1.3), (4, 1.03), (8, 0.95), (16, 0.95)])
def test_clients_that_keep_asking_gain_or_lose_little(load, least):
    assert Simulation(CROWDED, noise=0.05).speedup(load, 64, 50, requests=8 * load) > least


def test_a_useless_draft_reads_few_of_a_first_burst_of_long_prompts():
    assert Simulation(CROWDED, useless=True).speedup(8, 64, prompt=400) > 0.97


def test_a_first_request_does_not_try_a_draft_that_is_known_to_be_too_far():
    assert Simulation(FAR_DRAFT, useless=True).speedup(length=64, prompt=50) > 0.97


def test_a_busy_target_gains_a_quarter_over_a_call_for_each_token(monkeypatch):
    monkeypatch.setattr("orchestrator.speculation.planner._MOST_STEPS", 1)
    work = {"load": 16, "length": 64, "prompt": 50, "requests": 16, "certain": False}
    plain_ms = Simulation(GPU).time(**work, gamma=0)
    simulations = [Simulation(GPU, noise=0.05, seed=seed) for seed in range(4)]
    assert statistics.mean(plain_ms / s.time(**work, gamma=None) for s in simulations) > 1.25


def test_a_target_that_is_always_busy_still_speculates():
    """After the first few, no pass is as small as a plain one would be."""
    simulations = [Simulation(GPU, noise=0.05, seed=seed) for seed in range(4)]
    assert statistics.mean(s.speedup(16, 64, prompt=50) for s in simulations) > 1.2
    assert simulations[0].speedup(16, 3000) > 1.4


@pytest.mark.parametrize(("load", "expected"), [(1, 2), (4, 1.4)])
def test_speculation_comes_back_when_it_pays_again(load, expected):
    simulation = Simulation(SMOOTH, useless=True)
    simulation.speedup(load, length=1000)
    simulation.useless = False
    simulation.speedup(load, length=600)
    assert simulation.speedup(load, length=600) > expected


def test_speculation_comes_back_for_a_crowd_of_short_requests():
    simulation, work = Simulation(GPU, useless=True), {"load": 16, "length": 24, "requests": 320}
    simulation.speedup(**work)
    simulation.useless = False
    simulation.speedup(**work)
    assert simulation.speedup(**work) > 1.2


def test_it_comes_back_within_one_long_answer():
    """By then, the draft could never afford all the tokens that it has missed."""
    simulation = Simulation(QUANTISED)
    simulation.misses = range(500)
    simulation.speedup(length=1500)
    assert np.count_nonzero(simulation.sizes[-200:]) > 190


@pytest.mark.parametrize("start", range(40, 70, 5))
def test_a_few_early_misses_do_not_stop_speculation_for_long(start):
    simulations = [Simulation(QUANTISED, noise=0.1, seed=seed) for seed in range(4)]
    for simulation in simulations:
        simulation.misses = range(start, start + 5)
        assert simulation.speedup(length=128, prompt=60, requests=3) > 1.15


def test_a_draft_that_has_barely_won_is_tried_again():
    simulation = Simulation(QUANTISED)
    simulation.speedup(length=200)
    record = simulation.loop.planner._records[1]
    record.tokens = 1.001 * record.time
    assert simulation.speedup(length=128, prompt=60, requests=3) > 1.15


def test_catching_up_is_paid_from_the_balance():
    """A larger draft, for which the tokens of a long plain stretch cost more than 5%."""
    dear = Machine(QUANTISED.verify_ms, 8, 0.6, 1.5)
    for length in range(100, 1300, 150):
        assert Simulation(dear, useless=True).speedup(length=length) > 0.95


def test_more_rows_never_seem_cheaper():
    """The draft would refuse a negative price, and the request would lose its draft."""
    rng, sizes = random.Random(0), np.arange(1, 200)
    for _ in range(300):
        costs = PassCosts()
        for rows in rng.choices(range(1, 30), k=5):
            costs.observe(rows, rng.uniform(40, 50))
        assert np.diff([costs.ms(sizes, at_best=True), costs.ms(sizes)]).min() >= 0
