"""Around the experts' products: choosing them, sorting rows by them, and mixing their outputs."""

import numpy as np

from specserve.engine.kernels.cpu.intrinsics import arguments, floats, integers, kernel, record_at
from specserve.engine.kernels.cpu.softmax import exp
from specserve.engine.kernels.step import ADDRESS

CHOOSE = arguments("scores experts choices normalises scales chosen weights")


@kernel
def choose(record: int, row: int, scratch: int) -> None:
    a = record_at(record, CHOOSE)
    scores, left = floats(a.scores + row * a.experts * 4, a.experts), floats(scratch, a.experts)
    chosen = integers(a.chosen + row * a.choices * 8, a.choices)
    weights = floats(a.weights + row * a.choices * 4, a.choices)
    for i in range(len(left)):
        left[i] = scores[i]
    total = np.float32(0)
    for choice in range(len(chosen)):
        best = 0
        for i in range(len(left)):
            best = i if left[i] > left[best] else best
        chosen[choice], left[best] = best, -np.inf
        weights[choice] = exp(scores[best] - scores[chosen[0]])
        total += weights[choice]
    for i in range(0 if a.normalises else len(left)):
        total += exp(left[i] - scores[chosen[0]])
    for choice in range(len(chosen)):
        weights[choice] /= total
        if a.scales:
            weights[choice] *= floats(a.scales, a.experts)[chosen[choice]]


GROUP = arguments("chosen row_count choices experts rows places sources starts")


@kernel
def group(record: int, task: int, scratch: int) -> None:
    a = record_at(record, GROUP)
    rows, shape = integers(a.rows, (a.row_count, 5)), (a.row_count, a.choices)
    chosen, places = integers(a.chosen, shape), integers(a.places, shape)
    sources, starts = integers(a.sources, chosen.size), integers(a.starts, a.experts + 1)
    for expert in range(len(starts)):
        starts[expert] = 0
    for row in range(a.row_count):
        for choice in range(a.choices):
            starts[chosen[row, choice]] += rows[row, ADDRESS] >= 0
            sources[row * a.choices + choice], places[row, choice] = 0, -1
    for expert in range(a.experts):
        starts[expert + 1] += starts[expert]
    for row in range(a.row_count - 1, -1, -1):  # each expert's end moves down to its start
        for choice in range(a.choices if rows[row, ADDRESS] >= 0 else 0):
            starts[chosen[row, choice]] -= 1
            places[row, choice] = starts[chosen[row, choice]]
            sources[places[row, choice]] = row


MIX = arguments("x places weights choices width out add")


@kernel
def mix(record: int, row: int, scratch: int) -> None:
    a = record_at(record, MIX)
    out = floats(a.out + row * a.width * 4, a.width)
    for i in range(0 if a.add else len(out)):
        out[i] = 0
    for choice in range(row * a.choices, (row + 1) * a.choices):
        place = integers(a.places + choice * 8, 1)[0] if a.places else choice
        x, weight = floats(a.x + place * a.width * 4, a.width), floats(a.weights + choice * 4, 1)[0]
        for i in range(len(out) if place >= 0 else 0):
            out[i] += weight * x[i]
