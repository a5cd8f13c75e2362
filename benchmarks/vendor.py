"""The vendor's graphs and defaults beside ours on one Ultra, under the same cost model.

Run from the checkout: python -m benchmarks.vendor [experts] [drafts] [throughput]
All are estimates, with MXFP6 weights. `drafts` also runs an engine on the timed back end.
"""

import argparse
import dataclasses
import itertools
import json
import os
import tempfile
import time
from pathlib import Path

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

from scipy.optimize import brentq
from transformers import AutoConfig
from vllm import EngineArgs

from benchmarks import estimates, published
from benchmarks.lab import VARIANTS
from tests.engines import engine, generate, keys
from tests.plans import ULTRA, planned
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.cost.timing import Placement, fitted_constants, run_time
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.models.measure import measure
from vllm_qaic.planner.plan import plan
from vllm_qaic.planner.settings import DRAFT, MAIN
from vllm_qaic.tools.sizing.dry_run import dry_run
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.program_cost import ProgramCost
from vllm_qaic.tools.sizing.timed_program import TimedProgram
from vllm_qaic.tools.sizing.traffic import Traffic

CARD = PRODUCTS["ultra"]
MIXTURES = {
    "Qwen3 30B-A3B": published.QWEN3_30B_A3B,
    "gpt-oss-120b": AutoConfig.for_model("gpt_oss"),
    "Mixtral 8x7B": AutoConfig.for_model("mixtral"),
    "GLM-4.5-Air": AutoConfig.for_model("glm4_moe", head_dim=128, attention_bias=True),
}
PROMPT = 1024


def row(case, vendor, ours, unit="ms", remark=""):
    ratio = vendor / ours if unit == "ms" else ours / vendor
    print(
        f"| {case} | {vendor:.1f} {unit} | {ours:.1f} {unit} | {ratio:.2f}x | {remark}", flush=True
    )


def milliseconds(runs):
    return 1000 * sum(map(sum, runs))


def experts(_):
    for name, config in MIXTURES.items():
        mixture(name, measure(config), ProgramCost(config))


def mixture(name, model, cost):
    """The vendor's prefill_only program is the lab's first graph. Any other always gathers."""
    lanes = ProgramSpec(2, 1, ()).with_passes(ExpertForms(0), *VARIANTS[1].passes)
    gathered = ProgramSpec(2, 1, ()).with_passes(ExpertForms(None))

    def vendors(shape, context, spec=lanes):
        work = cost.work(shape, context, spec)
        return milliseconds(
            [run_time(work, Placement(CARD, 4, mxfp6=True), fitted_constants(), 0.5)]
        )

    def ours(context, **settings):
        program = planned(model, ULTRA, context, 1, num_devices=4, mxfp6=True, **settings)
        return TimedProgram(program, cost, CARD, fitted_constants())

    for chunk in (128, 512):
        producer = ours(2 * chunk, prefill_only=True, prefill_seq_len=chunk)
        found = milliseconds(producer.times(1, 0, chunk, chunk))
        row(f"{name}, prefill_only: a chunk of {chunk}", vendors(Shape(1, chunk), 2 * chunk), found)
    both = ours(2 * PROMPT)
    chunk = both.spec.chunk
    runs = [run for at in range(0, PROMPT, chunk) for run in both.times(1, at, chunk, at + chunk)]
    theirs = PROMPT // 128 * vendors(Shape(1, 128), 2 * PROMPT, gathered)
    forms = both.spec.find(ExpertForms).summary(in_lanes=True)
    row(f"{name}, both phases: first token", theirs, milliseconds(runs), remark=f"{chunk}; {forms}")
    step = milliseconds(ours(256).times(1, 127, 1, 128))
    row(f"{name}: decode, one request", vendors(Shape(1, 1), 256, gathered), step)


def drafts(folder):
    config = published.MODELS["Qwen3 8B"]
    config.architectures = ["Qwen3ForCausalLM"]
    config.save_pretrained(folder / "target")
    (folder / "draft").mkdir()
    (folder / "draft/config.json").write_text(json.dumps(published.DSPARK_CONFIG))
    target = str(folder / "target")
    given = dict(method="dspark", model=str(folder / "draft"), num_speculative_tokens=7)
    sizes = dict(max_model_len=4096, max_num_seqs=1, tensor_parallel_size=4)
    sizes |= dict(quantization="mxfp6", kv_cache_dtype="mxint8", skip_tokenizer_init=True)
    rate = brentq(lambda rate: sum(rate**depth for depth in range(8)) - 5.7, 0, 1)

    run = dry_run(
        EngineArgs(target, speculative_config=given, **sizes, **keys(num_cores=8)), "ultra"
    )
    estimator = Estimator(run, Traffic(input_len=128, output_len=256), rate)
    main, draft = (
        TimedProgram(
            run.plan.programs[role], estimator.cost(run.plan, role), CARD, fitted_constants()
        )
        for role in (MAIN, DRAFT)
    )
    ours = [
        milliseconds(main.times(1, 256, 8, 264, drafts=7)),
        milliseconds([draft.block_time(1, 264)]),
    ]
    theirs = [1000 * seconds for seconds in published.DSPARK_ROUND]
    for part, estimate, measured in zip(
        ("verify", "draft", "round"), [*ours, sum(ours)], [*theirs, sum(theirs)], strict=True
    ):
        error = estimate / measured - 1
        print(f"{part}: published {measured:.1f} ms, estimate {estimate:.1f} ms, {error:+.0%}")

    speeds = []
    for more in ({}, dict(speculative_config=given) | keys(acceptance_rate=rate)):
        environ = dict(VLLM_QAIC_BACKEND="timed", VLLM_QAIC_CARD="ultra")
        with engine(target, environ, long_prefill_token_threshold=0, **sizes, **more) as llm:
            generate(llm, [[5] * 8], max_tokens=8)
            count = 1500 if more else 300
            started = time.perf_counter()
            generate(llm, [[6] * 128], max_tokens=count)
            speeds.append(count / (time.perf_counter() - started))
    row("Qwen3 8B on timed, one request: plain, and DSpark", *speeds, unit="tokens/s")


def throughput(folder):
    estimates.save("Llama 3.1 8B", folder)
    sizes = dict(max_model_len=2048, quantization="mxfp6", kv_cache_dtype="mxint8")
    run = dry_run(
        EngineArgs(str(folder), tensor_parallel_size=4, skip_tokenizer_init=True, **sizes), "ultra"
    )
    estimator = Estimator(run, Traffic(input_len=PROMPT, output_len=256))

    def rate(chips, slots, **own):
        settings = run.plan.settings.with_keys(num_devices=chips, **own)
        settings = dataclasses.replace(settings, slots=slots, performance_mode="throughput")
        try:
            chosen = plan(settings, run.plan.main.model, ULTRA)
        except ConfigError:
            return 0, ""
        speed = estimator.estimate(chosen, slots)
        layout = f"{4 // chips} x {chips} chip(s), {slots} slots, chunk {chosen.spec.chunk}, {own}"
        return 4 // chips * speed.output_tokens_per_s, f"{layout}, {speed.tpot_ms:.0f} ms a token"

    layouts = list(itertools.product((1, 2, 4), (16, 32, 64)))
    default = rate(4, run.plan.settings.slots, preset="baseline")
    theirs = max(rate(*layout, preset="baseline") for layout in layouts)
    ours = max(rate(*layout, mixed_batches=mixed) for layout in layouts for mixed in (False, True))
    same = rate(4, run.plan.settings.slots)
    for case, (first, vendors), (second, own) in (
        ("the vendor's defaults, and our best layout", default, ours),
        ("the best layout of each", theirs, ours),
        ("the default layout for both", default, same),
    ):
        row(f"Llama 3.1 8B: {case}", first, second, "tokens/s", f"{vendors} / {own}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (experts, drafts, throughput)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts], metavar="|".join(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
