"""The block that start-up logs."""

from vllm_qaic.backends.protocol import AdapterSpec
from vllm_qaic.config import QaicConfig
from vllm_qaic.engine.plan import EnginePlan
from vllm_qaic.program.build import Program
from vllm_qaic.program.memory import gib


def startup_report(plan: EnginePlan, program: Program, block_size: int, seconds: float) -> str:
    spec, memory = plan.spec, plan.memory
    weights = "MXFP6" if spec.mxfp6 else "unquantised"
    if plan.config.qpc_path and not spec.mxfp6:
        weights = "as compiled"
    kv = "MXINT8" if spec.mxint8_kv else "unquantised"
    shapes = ", ".join(dict.fromkeys("{} x {}".format(*shape.grid) for shape in spec.shapes))
    contexts = sorted({shape.context for shape in spec.shapes} - {0})
    kv_size = gib(memory.kv(spec.ctx_len, spec.slots))
    pool = gib(memory.kv(block_size, plan.kv_blocks))
    export, compiled = (
        "miss" if built else "hit" for built in (program.exported, program.compiled)
    )
    source = "qpc_path" if plan.config.qpc_path else f"export {export}, program {compiled}"
    lines = [
        ("back end", f"{plan.backend.name}: {plan.backend.summary}"),
        ("precision", f"weights {weights}, KV cache {kv}, arithmetic {plan.backend.arithmetic}"),
        ("shapes", f"{shapes} (rows x tokens), context {spec.ctx_len}, {spec.slots} slots"),
        *([("contexts", ", ".join(map(str, contexts)))] if contexts else []),
        *(
            [("sampler", f"on the device, up to top_k={spec.sampler.max_top_k}")]
            if spec.sampler
            else []
        ),
        *([("adapters", _adapters(spec.adapters))] if spec.adapters else []),
        *([("draft", plan.draft.backend.summary)] if plan.draft else []),
        ("memory", f"weights {gib(memory.weights)}, KV {kv_size}, of {gib(memory.capacity)}"),
        ("prefixes", f"a host pool of up to {pool}" if plan.prefix_caching else "not cached"),
        ("cache", f"{source}: {program.folder}"),
        *(("note", note) for note in _notes(plan)),
    ]
    block = "".join(f"\n  {name:<10} {text}" for name, text in lines)
    return f"vllm-qaic loaded the model in {seconds:.1f} s{block}"


def _adapters(spec: AdapterSpec) -> str:
    if not spec.places:
        return "built into the program"
    return f"{spec.places} place(s) of rank {spec.rank}, for {', '.join(spec.kinds)}"


def _notes(plan: EnginePlan) -> list[str]:
    config, unset = plan.config, QaicConfig()
    card_only = (
        "device_group",
        "num_devices",
        "prefill_queue_len",
        "run_timeout_s",
        "runtime_debug",
    )
    given = [name for name in card_only if getattr(config, name) != getattr(unset, name)]
    compiler = [k for k, value in vars(config.compiler).items() if value != vars(unset.compiler)[k]]
    if config.reference_fp16 and plan.backend.name == "reference":
        compiler = [name for name in compiler if name != "node_precision_info"]
    notes = [*config.notes, *plan.notes]
    if plan.backend.name != "card" and given + compiler:
        notes.append(f"only a card makes use of {', '.join(given + compiler)}")
    elif config.qpc_path and compiler:
        notes.append(
            f"qpc_path is compiled already, so these have no effect: {', '.join(compiler)}"
        )
    if config.reference_fp16 and plan.backend.name != "reference":
        notes.append("only the reference back end makes use of reference_fp16")
    return notes
