"""What start-up logs. The first line stands alone, for those who search a log."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_qaic.backends.protocol import Backend
from vllm_qaic.cost.memory import gib
from vllm_qaic.features.refine.graph import Refine
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.pooling import Pool
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.spec import Spec
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import DRAFT, ENCODER, MAIN
from vllm_qaic.program.build import Program
from vllm_qaic.version import __version__


class Loading(NamedTuple):
    """What came of loading an engine. The program and the bytes are those of the main program."""

    program: Program
    backends: Mapping[str, Backend]
    seconds: float
    measured_bytes: int


def startup_report(plan: Plan, loading: Loading) -> str:
    """The message that an engine logs once it has loaded."""
    spec = plan.spec
    memory = plan.main.memory
    backend = loading.backends[MAIN]
    plain = "as compiled" if plan.main.precompiled else "unquantised"
    formats = f"weights {'MXFP6' if spec.formats.mxfp6 else plain}"
    formats += " refined" if spec.find(Refine) else ""
    shapes = f"shapes {_shapes(spec)}"
    planned = f"{gib(memory.weights)} of weights"
    if plan.settings.task == "generate":
        formats += f", KV cache {'MXINT8' if spec.formats.mxint8_kv else 'unquantised'}"
        shapes += f", context {spec.ctx_len}, {spec.slots} slots"
        planned += f" and {gib(memory.device_kv(spec.ctx_len, spec.slots))} of KV"
        own = _features(plan, loading.backends)
    else:
        own = {"task": _task(plan)}
    first = (
        f"back end {backend.name} ({backend.summary}); {formats}, arithmetic {backend.arithmetic}; "
        f"{shapes}; memory {planned} planned, {gib(loading.measured_bytes)} measured, in "
        f"{gib(memory.capacity)}; version {__version__}"
    )
    folder, exported, compiled = loading.program
    cache = f"export {'miss' if exported else 'hit'}, program {'miss' if compiled else 'hit'}"
    lines = [
        *own.items(),
        ("cache", f"{'qpc_path' if plan.main.precompiled else cache}: {folder}"),
        *(("note", note) for note in plan.all_notes),
    ]
    block = "".join(f"\n  {name:<10} {text}" for name, text in lines if text)
    return f"vllm-qaic loaded the model in {loading.seconds:.1f} s: {first}{block}"


def _features(plan: Plan, backends: Mapping[str, Backend]) -> dict[str, object]:
    spec = plan.spec
    cache = plan.settings.cache
    sampler = spec.find(DeviceSampler)
    adapters = spec.find(Adapters)
    pool = gib(plan.main.memory.kv(cache.block_size, plan.kv_blocks))
    prefixes = "in the device's blocks" if spec.find(Pages) else f"a host pool of up to {pool}"
    return {
        "contexts": ", ".join(map(str, sorted({shape.context for shape in spec.shapes} - {0}))),
        "sampler": sampler and f"on the device, up to top_k={sampler.max_top_k}",
        "adapters": adapters and _adapters(adapters),
        "draft": plan.draft and backends[DRAFT].summary,
        "encoder": plan.encoder and f"{_shapes(plan.encoder.spec)}; {backends[ENCODER].summary}",
        "pages": spec.find(Pages) and f"{plan.kv_blocks} blocks of {cache.block_size} tokens",
        "prefixes": prefixes if cache.prefix_caching else "not cached",
    }


def _task(plan: Plan) -> str:
    pooling = plan.settings.pooling
    if pooling is None or plan.spec.task != "embed":
        return plan.spec.task
    pool = plan.spec.find(Pool)
    where = f"{pool.method} on the device" if pool else f"{pooling.method} on the host"
    return f"embed, pooling {where}"


def _shapes(spec: Spec) -> str:
    grids = dict.fromkeys("{} x {}".format(*shape.grid) for shape in spec.shapes)
    return f"{', '.join(grids)} (rows x tokens)"


def _adapters(spec: Adapters) -> str:
    if not spec.max_loras:
        return "built into the program"
    return f"up to {spec.max_loras} at once, of rank {spec.rank}, for {', '.join(spec.kinds)}"
