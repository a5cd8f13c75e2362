"""The block that start-up logs."""

from vllm_qaic.config import QaicConfig
from vllm_qaic.engine.plan import EnginePlan
from vllm_qaic.program.build import Program
from vllm_qaic.program.memory import gib


def startup_report(plan: EnginePlan, program: Program, seconds: float) -> str:
    spec, memory = plan.spec, plan.memory
    weights = "MXFP6" if spec.mxfp6 else "unquantised"
    kv = "MXINT8" if spec.mxint8_kv else "unquantised"
    shapes = ", ".join(f"{shape.batch_size} x {shape.seq_len}" for shape in spec.shapes)
    kv_size = gib(memory.kv(spec.ctx_len, spec.slots))
    export, compiled = (
        "miss" if built else "hit" for built in (program.exported, program.compiled)
    )
    lines = [
        ("back end", _backend_line(plan)),
        ("precision", f"weights {weights}, KV cache {kv}, arithmetic {plan.backend.arithmetic}"),
        ("shapes", f"{shapes} (rows x tokens), context {spec.ctx_len}, {spec.slots} slots"),
        ("memory", f"weights {gib(memory.weights)}, KV {kv_size}, of {gib(memory.capacity)}"),
        ("cache", f"export {export}, program {compiled}: {program.folder}"),
        *(("note", note) for note in _notes(plan)),
    ]
    block = "".join(f"\n  {name:<10} {text}" for name, text in lines)
    return f"vllm-qaic loaded the model in {seconds:.1f} s{block}"


def _backend_line(plan: EnginePlan) -> str:
    if plan.config.backend == "auto" and plan.backend.name == "sim":
        return f"sim: no SDK in {plan.config.sdk_dir}, so the CPU simulates the card"
    return plan.backend.name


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
    given += [k for k, value in vars(config.compiler).items() if value != vars(unset.compiler)[k]]
    if given and plan.backend.name != "card":
        return [*config.notes, f"only a card makes use of {', '.join(given)}"]
    return list(config.notes)
