"""Turn a checkpoint into a compiled program: export, apply the passes, compile.

The export and the program are cached apart, so new shapes need no new export.
"""

import dataclasses
import logging
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import Backend, ChunkedSpec, ProgramSpec, Spec, specialisations
from vllm_qaic.checkpoints.checkpoint import Checkpoint, describe_config
from vllm_qaic.checkpoints.weight_files import mostly_float32
from vllm_qaic.cost.memory import MemoryPlan, gib
from vllm_qaic.errors import CacheError
from vllm_qaic.features.refine.channels import loudest_channels
from vllm_qaic.graph.check import check_graph
from vllm_qaic.graph.passes.four_bit import keep_four_bit
from vllm_qaic.graph.passes.precision import (
    keep_biased_routing_in_float32,
    keep_residuals_in_float32,
)
from vllm_qaic.graph.stored_weights import load_export
from vllm_qaic.models.architectures import OVERFLOWING_TYPES, table_positions
from vllm_qaic.models.record import ModelRecord
from vllm_qaic.models.size import measure
from vllm_qaic.models.vision_types import MAX_GRID_SIDE
from vllm_qaic.planner.passes import apply_passes
from vllm_qaic.program.description import Description
from vllm_qaic.program.disk import four_bit_saving, stored_bytes
from vllm_qaic.sources import source_digest
from vllm_qaic.store import JSON, Entry, Store

if TYPE_CHECKING:
    import onnx_ir as ir

logger = logging.getLogger(f"vllm.{__name__}")

_EXPORT_TOOLS = ("torch", "transformers", "onnx", "onnx-ir", "onnxscript")


@dataclass(frozen=True)
class Program:
    """A compiled program's folder, and which steps had to run because the cache missed."""

    folder: Path
    exported: bool = False
    compiled: bool = False


def exporter_identity() -> dict[str, JSON]:
    """The plugin's code and the libraries that shape a graph, as part of a cache key."""
    return {"code": source_digest(), "tools": {tool: version(tool) for tool in _EXPORT_TOOLS}}


def build_program(
    checkpoint: Checkpoint, spec: Spec, backend: Backend, store: Store, label: str
) -> Program:
    """Find the program for a checkpoint and a spec in the cache, or else build it there.

    `label` names the model in the log and in `vllm-qaic cache list`.
    """
    _, program_key = _keys(checkpoint, spec, backend, store)
    if program := store.find("programs", program_key):
        return Program(program.path)
    require_room(checkpoint, spec, backend, store, label)
    graph = _obtain_export(checkpoint, spec, store, label)

    def write_program(folder: Path) -> None:
        model = program_graph(checkpoint, spec, store, label)
        logger.info("Compiling %s for the %s back end.", label, backend.name)
        backend.compile(model, spec, folder)
        size = measure(checkpoint.config, spec.task).numbers()
        weights = tuple(checkpoint.digests(store))
        record = ModelRecord.of(checkpoint.config, spec.task)
        Description(backend.name, spec, size, backend.chips, weights=weights, model=record).save(
            folder
        )

    program = store.get_or_build("programs", program_key, write_program, label=label)
    return Program(program.path, exported=not graph.hit, compiled=not program.hit)


def program_graph(checkpoint: Checkpoint, spec: Spec, store: Store, label: str) -> "ir.Model":
    """The graph that a back end compiles for a spec."""
    config = checkpoint.config
    model = load_export(_obtain_export(checkpoint, spec, store, label).path)
    channels = loudest_channels(checkpoint, store, label) if spec.refined else None
    keep_biased_routing_in_float32(model)
    apply_passes(model, spec, config, channels)
    if not spec.mxfp6:
        keep_four_bit(model)
    if config.get_text_config().model_type in OVERFLOWING_TYPES:
        keep_residuals_in_float32(model)
    check_graph(model, specialisations(spec))
    return model


def _obtain_export(checkpoint: Checkpoint, spec: Spec, store: Store, label: str) -> Entry:
    def write_graph(folder: Path) -> None:
        logger.info("Exporting %s to ONNX.", label)
        _export(checkpoint, _positions(checkpoint.config, spec), folder, spec)

    key = _export_key(checkpoint, spec, store)
    return store.get_or_build("exports", key, write_graph, label=label)


def require_room(
    checkpoint: Checkpoint, spec: Spec, backend: Backend, store: Store, label: str
) -> None:
    """Raise a CacheError if what `build_program` has yet to write would fill the disk."""
    export_key, program_key = _keys(checkpoint, spec, backend, store)
    config = checkpoint.config
    # The size of the decoder says nothing of its encoder's.
    if spec.task == "encode" or store.find("programs", program_key):
        return
    stored = stored_bytes(
        config, spec.task, mostly_float32(checkpoint.files), spec.mxfp6, spec.refined
    )
    export = 0 if store.find("exports", export_key) else stored.export
    footprint = backend.footprint()
    program = MemoryPlan.of(measure(config, spec.task), footprint, total=0).weights
    if not spec.mxfp6:
        program -= four_bit_saving(config, footprint)
    if backend.name == "card":
        program += stored.while_compiling
    free = store.free_bytes()
    if export + program > free:
        raise CacheError(
            f"Building {label} needs an estimated {gib(export + program)} in {store.root}: "
            f"{gib(export)} for the export and {gib(program)} to compile it. Only {gib(free)} is "
            "free. Make room there, as with `vllm-qaic cache prune`, or set VLLM_CACHE_ROOT to a "
            "folder on a larger disk."
        )


def build_without_weights(
    config: PreTrainedConfig, spec: ProgramSpec, backend: Backend, store: Store, label: str
) -> Program:
    """Find or build a decoder's program for a back end that reads no weights."""

    def write_program(folder: Path) -> None:
        from vllm_qaic.export.exporter import trace_without_weights

        logger.info("Tracing %s for the %s back end.", label, backend.name)
        model = trace_without_weights(config)
        apply_passes(model, spec, config)
        if not spec.mxfp6:
            keep_four_bit(model)
        check_graph(model, specialisations(spec))
        backend.compile(model, spec, folder)
        size = measure(config).numbers()
        record = ModelRecord.of(config, spec.task)
        Description(backend.name, spec, size, backend.chips, model=record).save(folder)

    key: dict[str, JSON] = {
        "export": exporter_identity() | {"config": describe_config(config)},
        "backend": backend.name,
        "tools": backend.identity(),
        "spec": dataclasses.asdict(spec),
    }
    program = store.get_or_build("programs", key, write_program, label=label)
    return Program(program.path, exported=not program.hit, compiled=not program.hit)


def _positions(config: PreTrainedConfig, spec: Spec) -> int:
    return MAX_GRID_SIDE if spec.task == "encode" else table_positions(config, spec.ctx_len)


def _export_key(checkpoint: Checkpoint, spec: Spec, store: Store) -> dict[str, JSON]:
    key: dict[str, JSON] = {
        **exporter_identity(),
        "task": spec.task,
        "checkpoint": checkpoint.identity(store),
        "positions": _positions(checkpoint.config, spec),
    }
    return key | {"chunked": True} if isinstance(spec, ChunkedSpec) else key


def _keys(
    checkpoint: Checkpoint, spec: Spec, backend: Backend, store: Store
) -> tuple[dict[str, JSON], dict[str, JSON]]:
    """The cache keys of the export and of the program."""
    export_key = _export_key(checkpoint, spec, store)
    program_key: dict[str, JSON] = {
        "export": store.digest(export_key),
        "backend": backend.name,
        "tools": backend.identity(),
        "spec": dataclasses.asdict(spec),
    }
    return export_key, program_key


def _export(checkpoint: Checkpoint, positions: int, folder: Path, spec: Spec) -> None:
    # The tracer takes seconds to import, which a warm start should not pay.
    from vllm_qaic.export.encoders import encoder_module, trace_encoder
    from vllm_qaic.export.exporter import export
    from vllm_qaic.export.pooling import trace_chunked, trace_pooling

    task = spec.task
    if isinstance(spec, ChunkedSpec):
        export(checkpoint, positions, folder, task, trace_chunked)
    elif task == "generate":
        export(checkpoint, positions, folder)
    elif task == "encode":
        export(checkpoint, positions, folder, task, trace_encoder, encoder_module)
    else:
        export(checkpoint, positions, folder, task, lambda lm: trace_pooling(lm, task))
