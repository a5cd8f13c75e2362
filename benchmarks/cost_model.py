"""Each published figure beside its estimate, with that figure's model left out of the fit.

Run from the checkout: python -m benchmarks.cost_model [--write]
With --write, the constants that are fitted to all the figures go into the plugin's data file.
"""

import argparse
import json
import statistics
import tempfile

from benchmarks.published import EMBEDDERS, EXPERT_DECODE, FIGURES, MODELS, QWEN3_30B_A3B
from vllm_qaic.cost.calibration import Timing, fit
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.cost.timing import CONSTANTS_FILE, Placement, fitted_constants
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.tools.sizing.program_cost import ProgramCost

# An error of about this size in a figure weighs as much as one spread in a constant's prior.
NOISE = 0.1


def count_work():
    costs = {name: ProgramCost(config) for name, config in MODELS.items()}
    return {figure: _timing(figure, costs[figure.model]) for figure in FIGURES}


def _timing(f, cost, *passes):
    return Timing(
        cost.work(Shape(f.rows, f.tokens), f.context, ProgramSpec(2, 1, ()).with_passes(*passes)),
        Placement(PRODUCTS[f.card], f.chips, f.stages, f.mxfp6, f.mxint8_kv),
        f.seconds,
        f.held / f.context,
    )


def _line(figure, estimate):
    return (
        f"{figure.model:16} {figure.card:8} {figure.chips} chip(s) in {figure.stages} stage(s), "
        f"{'MXFP6' if figure.mxfp6 else 'fp16':5} {figure.rows:2} x {figure.tokens:<3}: "
        f"published {1000 * figure.seconds:5.1f} ms, estimate {1000 * estimate:5.1f} ms, "
        f"{estimate / figure.seconds - 1:+.0%}"
    )


def print_experts():
    """Its prefill figures are in benchmarks/lanes.py."""
    timing = _timing(EXPERT_DECODE, ProgramCost(QWEN3_30B_A3B), ExpertForms(None))
    print(f"Outside the fit:\n{_line(EXPERT_DECODE, timing.estimate(fitted_constants()))}")


def print_embedders():
    # Its import silences vLLM's log, and tests import this module.
    from benchmarks.estimates import report

    for name, (config, published) in EMBEDDERS.items():
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            flags = ("--card=standard", "--input-len=512", "--concurrency=64")
            rate = report(folder, *flags)["estimate"]["requests_per_s"]
        print(
            f"{name}: published {published} texts/s, estimate {rate:.0f}, "
            f"{rate / published - 1:+.0%}"
        )


def write_table(table, fitted):
    data = json.loads(CONSTANTS_FILE.read_text())
    for name, value in fitted._asdict().items():
        data[table][name]["value"] = float(f"{value:.3g}")
    CONSTANTS_FILE.write_text(json.dumps(data, indent=2) + "\n")


def main(timings, write):
    errors = {"decode": [], "prefill": []}
    for model in MODELS:
        constants = fit([timings[figure] for figure in timings if figure.model != model], NOISE)
        for figure in (figure for figure in timings if figure.model == model):
            estimate = timings[figure].estimate(constants)
            error = estimate / figure.seconds - 1
            errors["decode" if figure.tokens == 1 else "prefill"].append(abs(error))
            print(_line(figure, estimate))
    for kind, sizes in errors.items():
        print(
            f"{kind}: {len(sizes)} figures, median {statistics.median(sizes):.0%}, "
            f"worst {max(sizes):.0%}"
        )
    if write:
        write_table("constants", fit(list(timings.values()), NOISE))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="save the fitted constants")
    write = parser.parse_args().write
    main(count_work(), write)
    print_experts()
    print_embedders()
