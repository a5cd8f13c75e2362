"""Each of the lab's graphs for experts beside its estimate, with that graph left out of the fit.

Run from the checkout: python -m benchmarks.lanes [--write]
With --write, the rates that are fitted to all the graphs go into the plugin's data file.
"""

import argparse
import itertools
import statistics

from benchmarks.cost_model import write_table
from benchmarks.lab import CHIPS, CHUNKS, VARIANTS
from benchmarks.published import QWEN3_30B_A3B
from vllm_qaic.cost.calibration import likeliest
from vllm_qaic.cost.lane_timing import LaneRates
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.cost.timing import Placement, fitted_constants, run_time
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.tools.sizing.program_cost import ProgramCost

# An error of about this size in a figure weighs as much as one spread in a rate's prior.
NOISE = 0.1
TOLERANCE = 0.25


def count_work(cost):
    """By variant and chunk: the run's work and placement, and the lab's seconds."""
    runs = {}
    for number, variant in VARIANTS.items():
        spec = ProgramSpec(2, 1, ()).with_passes(ExpertForms(0), *variant.passes)
        for chunk, size, ms in zip(CHUNKS, variant.granularity, variant.milliseconds, strict=True):
            flags = dict(keeps_lanes=bool(variant.attention))
            flags |= dict(granularity=size) if size else {}
            placement = Placement(PRODUCTS["ultra"], CHIPS, mxfp6=True, **flags)
            runs[number, chunk] = cost.work(Shape(1, chunk), 2 * chunk, spec), placement, ms / 1000
    return runs


def estimate(run, rates=None):
    work, placement, _ = run
    return sum(run_time(work, placement, fitted_constants(), 0.5, rates))


def fit(runs):
    def ratios(rates):
        return [estimate(run, rates) / run[2] for run in runs]

    return likeliest(LaneRates, "lane_rates", ratios, NOISE)


def main(write):
    runs, estimates = count_work(ProgramCost(QWEN3_30B_A3B)), {}
    for number, variant in VARIANTS.items():
        rates = fit([run for key, run in runs.items() if key[0] != number])
        cells = []
        for chunk in CHUNKS:
            run = runs[number, chunk]
            seconds = estimates[number, chunk] = estimate(run, rates)
            cells.append(f"{1000 * run[2]:6.0f} {1000 * seconds:6.0f} {seconds / run[2] - 1:+4.0%}")
        print(f"{number:2} {variant.title:35} {' | '.join(cells)}")
    errors = [abs(estimates[key] / runs[key][2] - 1) for key in runs]
    print(f"In ms, for chunks of {CHUNKS}: the lab's figure, the estimate, and its error.")
    print(f"{len(errors)} figures: median {statistics.median(errors):.0%}, worst {max(errors):.0%}")
    pairs = [
        (fast, slow)
        for fast, slow in itertools.permutations(runs, 2)
        if runs[slow][2] > (1 + TOLERANCE) * runs[fast][2]
    ]
    swapped = [(fast, slow) for fast, slow in pairs if estimates[fast] >= estimates[slow]]
    print(f"Of {len(pairs)} pairs that differ by over {TOLERANCE:.0%}, out of order: {swapped}")
    if write:
        write_table("lane_rates", fit(list(runs.values())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="save the fitted rates")
    main(parser.parse_args().write)
