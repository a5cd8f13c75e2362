"""The share of a card's work that is padding, on a mixed trace. It is counted, and not timed."""

import numpy as np

from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.formula import ShapeCost
from vllm_qaic.cost.timing import fitted_constants, run_time
from vllm_qaic.graph.shape import Shape
from vllm_qaic.models.info import ModelInfo, ModelSize
from vllm_qaic.planner.shapes import choose_shapes, decoder_spec
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.runtime.workload import workload

CONTEXT = 4096
SLOTS = 16
CHUNK = 128
REQUESTS = 200
LLAMA_3_8B = ModelInfo.dense(
    "llama", ModelSize(32, 4096, 32, 8, 128, 128_256, 7_504_658_432, 525_602_816)
)
CONFIG = QaicConfig().updated(num_devices=4, mxfp6=True, mxint8_kv=True)
COST = ShapeCost.of(LLAMA_3_8B, CONFIG)


def steps():
    """Yield the rows of each step of a simulated server.

    Its traffic has quiet spells and bursts, with prompts around 300 tokens and answers around 150.
    """
    rng = np.random.default_rng(0)
    prompts = rng.lognormal(np.log(300), 1, REQUESTS).astype(int).clip(1, 3000)
    answers = rng.lognormal(np.log(150), 0.7, REQUESTS).astype(int).clip(1, 1000)
    gaps = rng.exponential(np.where(np.arange(REQUESTS) // 25 % 2, 8, 100))
    waiting = list(zip(gaps.cumsum(), prompts, answers, strict=True))
    running = {}
    step = 0
    while waiting or running:
        step += 1
        while waiting and waiting[0][0] <= step and len(running) < SLOTS:
            _, prompt, answer = waiting.pop(0)
            running[min(set(range(SLOTS)) - set(running))] = (0, prompt, prompt + answer)
        rows = []
        for slot, (done, prompt, end) in list(running.items()):
            stop = max(done + 1, min(done + CHUNK, prompt))
            rows.append(Row(slot, done, [0] * (stop - done), stop >= prompt))
            running[slot] = (stop, prompt, end)
            if stop == end:
                del running[slot]
        yield rows


def simulate(shapes):
    """The share of the multiply-adds that is padding, and the estimated seconds of all the runs."""
    spec = decoder_spec(CONTEXT, SLOTS, shapes, CONFIG.formats)
    order = COST.cheapest_first(spec)
    runs = [run for rows in steps() for run in pack_rows(rows, spec, order)[0]]
    work = workload(runs, spec, LLAMA_3_8B.work)
    times = (
        run_time(
            COST.work(run.shape, CONTEXT),
            COST.placement,
            fitted_constants(),
            run.filled(spec.context_len(run.shape)),
        )
        for run in runs
    )
    return 1 - work.useful / work.total, sum(map(sum, times))


def main():
    """Print both with no buckets, and with those of each performance mode."""
    choices = {"no buckets": (Shape(1, CHUNK), Shape(SLOTS, 1))}
    for mode in ("throughput", "balanced", "interactivity"):
        choices[mode] = choose_shapes(CONFIG, COST, mode, CONTEXT, SLOTS, CHUNK)
    for name, shapes in choices.items():
        share, seconds = simulate(shapes)
        print(f"{name}: {len(shapes)} shapes, {share:.0%} padding, an estimated {seconds:.0f} s")


if __name__ == "__main__":
    main()
