"""What start-up logs. The first line stands alone, for those who search a log."""

import logging
from collections.abc import Mapping, Sequence

from vllm_qaic.backends.protocol import AdapterSpec, Spec
from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.memory import gib
from vllm_qaic.features.pooling.plan import PoolingPlan
from vllm_qaic.planner.plan import EnginePlan
from vllm_qaic.program.build import Program
from vllm_qaic.version import __version__

logger = logging.getLogger(f"vllm.{__name__}")

_Plan = EnginePlan | PoolingPlan


def log_context(plan: _Plan, longest: int) -> None:
    """Log the engine's context, and how to raise it if the model allows a `longest` one."""
    context = plan.max_model_len
    if context >= longest:
        logger.info("Using max model len %d.", context)
        return
    how = "compile it again with a larger" if plan.config.qpc_path else "set"
    logger.info(
        "Using max model len %d, though the model allows %d. To raise it, %s --max-model-len.",
        context,
        longest,
        how,
    )


def startup_report(
    plan: EnginePlan, program: Program, block_size: int, seconds: float, loaded_bytes: int
) -> str:
    """The message that an engine which generates logs once it has loaded."""
    spec = plan.spec
    memory = plan.memory
    encoder = plan.multimodal and plan.multimodal.encoder
    contexts = sorted({shape.context for shape in spec.shapes} - {0})
    kv_size = gib(memory.device_kv(spec.ctx_len, spec.slots))
    pool = gib(memory.kv(block_size, plan.kv_blocks))
    prefixes = "in the device's blocks" if spec.pages else f"a host pool of up to {pool}"
    main = (
        _precision(plan, f"KV cache {'MXINT8' if spec.mxint8_kv else 'unquantised'}"),
        f"shapes {_shapes(spec)}, context {spec.ctx_len}, {spec.slots} slots",
        f"memory {gib(memory.weights)} of weights and {kv_size} of KV planned, "
        f"{gib(loaded_bytes)} measured, in {gib(memory.capacity)}",
    )
    lines = {
        "contexts": ", ".join(map(str, contexts)),
        "sampler": spec.sampler and f"on the device, up to top_k={spec.sampler.max_top_k}",
        "adapters": spec.adapters and _adapters(spec.adapters),
        "draft": plan.draft and plan.draft.backend.summary,
        "encoder": encoder and f"{_shapes(encoder.spec)}; {encoder.backend.summary}",
        "pages": spec.pages and f"{plan.kv_blocks} blocks of {block_size} tokens",
        "prefixes": prefixes if plan.prefix_caching else "not cached",
    }
    return _block(plan, program, seconds, main, lines)


def pooling_report(plan: PoolingPlan, program: Program, seconds: float, loaded_bytes: int) -> str:
    """The message that a pooling engine logs once it has loaded."""
    spec = plan.spec
    memory = plan.memory
    pooling = f"{spec.pooling} on the device" if spec.pooling else f"{plan.method} on the host"
    main = (
        _precision(plan),
        f"shapes {_shapes(spec)}",
        f"memory {gib(memory.weights)} of weights planned, "
        f"{gib(loaded_bytes)} measured, in {gib(memory.capacity)}",
    )
    task = f"embed, pooling {pooling}" if spec.task == "embed" else spec.task
    return _block(plan, program, seconds, main, {"task": task})


def _block(
    plan: _Plan, program: Program, seconds: float, main: Sequence[str], own: Mapping[str, object]
) -> str:
    export = "miss" if program.exported else "hit"
    compiled = "miss" if program.compiled else "hit"
    source = "qpc_path" if plan.config.qpc_path else f"export {export}, program {compiled}"
    lines = [
        *own.items(),
        ("cache", f"{source}: {program.folder}"),
        *(("note", note) for note in _notes(plan)),
    ]
    block = "".join(f"\n  {name:<10} {text}" for name, text in lines if text)
    backend = f"back end {plan.backend.name} ({plan.backend.summary})"
    first = "; ".join([backend, *main, f"version {__version__}"])
    return f"vllm-qaic loaded the model in {seconds:.1f} s: {first}{block}"


def _precision(plan: _Plan, *more: str) -> str:
    plain = "as compiled" if plan.config.qpc_path else "unquantised"
    weights = f"weights {'MXFP6' if plan.spec.mxfp6 else plain}{' refined' * plan.spec.refined}"
    return ", ".join([weights, *more, f"arithmetic {plan.backend.arithmetic}"])


def _shapes(spec: Spec) -> str:
    grids = dict.fromkeys("{} x {}".format(*shape.grid) for shape in spec.shapes)
    return f"{', '.join(grids)} (rows x tokens)"


def _adapters(spec: AdapterSpec) -> str:
    if not spec.max_loras:
        return "built into the program"
    return f"up to {spec.max_loras} at once, of rank {spec.rank}, for {', '.join(spec.kinds)}"


def _notes(plan: _Plan) -> list[str]:
    config = plan.config
    unset = QaicConfig()
    given = config.given("device_group num_devices prefill_queue_len run_timeout_s runtime_debug")
    compiler = [k for k, value in vars(config.compiler).items() if value != vars(unset.compiler)[k]]
    compiler = [name for name in compiler if name != "program"]
    if config.reference_fp16 and plan.backend.name == "reference":
        compiler = [name for name in compiler if name != "node_precision_info"]
    notes = [*config.notes, *plan.notes]
    if config.subfunctions and isinstance(plan, PoolingPlan):
        notes.append("use_onnx_subfunctions has no effect on a pooling model")
    elif config.subfunctions:
        compiler.append("use_onnx_subfunctions")
    if config.card != unset.card and plan.backend.name != "timed":
        notes.append("only the timed back end makes use of VLLM_QAIC_CARD")
    if plan.backend.name == "timed":
        given = [name for name in given if name != "num_devices"]
        compiler = [name for name in compiler if name != "stages"]
    if plan.backend.name != "card" and given + compiler:
        notes.append(f"only a card makes use of {', '.join(given + compiler)}")
    elif config.qpc_path and compiler:
        notes.append(
            f"qpc_path is compiled already, so these have no effect: {', '.join(compiler)}"
        )
    if config.reference_fp16 and plan.backend.name != "reference":
        notes.append("only the reference back end makes use of reference_fp16")
    return notes
