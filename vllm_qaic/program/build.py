"""Turn a checkpoint into a compiled program: export, apply the passes, compile.

The export and the program are cached apart, so new shapes need no new export.
"""

import dataclasses
import logging
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_qaic.backends.protocol import Backend
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.checkpoints.weight_files import mostly_float32
from vllm_qaic.config.tables import Scope
from vllm_qaic.cost.memory import MemoryPlan, four_bit_saving, gib
from vllm_qaic.errors import CacheError
from vllm_qaic.features.refine.channels import any_channels, outlier_channels
from vllm_qaic.features.refine.graph import CHANNELS, Refine
from vllm_qaic.graph.check import check_graph
from vllm_qaic.graph.passes.four_bit import FourBitWeights
from vllm_qaic.graph.spec import ChunkedSpec, Spec
from vllm_qaic.graph.stored_weights import load_export
from vllm_qaic.models.architectures import table_positions
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.models.vision_types import MAX_GRID_SIDE
from vllm_qaic.program.description import write_description
from vllm_qaic.program.disk import stored_bytes
from vllm_qaic.sources import source_digest
from vllm_qaic.store import JSON, Entry, Store

if TYPE_CHECKING:
    import onnx_ir as ir

logger = logging.getLogger(f"vllm.{__name__}")

_EXPORT_TOOLS = ("torch", "transformers", "onnx", "onnx-ir", "onnxscript")


class Program(NamedTuple):
    """A compiled program's folder, and which steps had to run because the cache missed."""

    folder: Path
    exported: bool = False
    compiled: bool = False


def exporter_identity() -> dict[str, JSON]:
    """The plugin's code and the libraries that shape a graph, as part of a cache key."""
    return {"code": source_digest(), "tools": {tool: version(tool) for tool in _EXPORT_TOOLS}}


def apply_without_weights(traced: "ir.Model", spec: Spec, model: ModelInfo) -> None:
    """Turn a graph with no weights into a program's, which can be measured and not run."""
    traced.meta[CHANNELS] = any_channels(model)
    passes = tuple(own for own in spec.passes if not own.reads_weights)
    dataclasses.replace(spec, passes=passes).apply(traced)


@dataclasses.dataclass(frozen=True)
class Build:
    """The making of one program from a checkpoint, by way of the cache."""

    checkpoint: Checkpoint
    model: ModelInfo
    spec: Spec
    store: Store
    # Names the model in the log and in `vllm-qaic cache list`.
    label: str

    def program(self, backend: Backend) -> Program:
        """Find the program in the cache, or else build it there."""
        key = self._program_key(backend)
        if program := self.store.find("programs", key):
            return Program(program.path)
        computes = backend.info().computes
        if computes:
            self.require_room(backend)
        was_exported = computes and self._export().hit

        def write(folder: Path) -> None:
            graph = self.graph() if computes else self._graph_without_weights()
            logger.info("Compiling %s for the %s back end.", self.label, backend.name)
            backend.compile(graph, self.spec, folder)
            weights = self.checkpoint.digests(self.store) if computes else ()
            write_description(folder, backend, self.spec, self.model, weights)

        program = self.store.get_or_build("programs", key, write, label=self.label)
        return Program(program.path, exported=not was_exported, compiled=not program.hit)

    def is_built(self, backend: Backend) -> bool:
        """Whether the cache has the program."""
        return bool(self.store.find("programs", self._program_key(backend)))

    def graph(self) -> "ir.Model":
        """The graph that a back end compiles."""
        graph = load_export(self._export().path)
        if self.spec.find(Refine):
            channels = outlier_channels(self.checkpoint, self.model, self.store, self.label)
            graph.meta[CHANNELS] = channels
        self.spec.apply(graph)
        check_graph(graph, self.spec.specialisations())
        return graph

    def require_room(self, backend: Backend) -> None:
        """Raise a CacheError if what `program` has yet to write would fill the disk."""
        store = self.store
        # The size of the decoder says nothing of its encoder's.
        if self.spec.task == "encode" or self.is_built(backend):
            return
        formats = self.spec.formats
        is_float32 = mostly_float32(self.checkpoint.files)
        stored = stored_bytes(self.model, is_float32, formats.mxfp6, bool(self.spec.find(Refine)))
        export = 0 if store.find("exports", self._export_key()) else stored.export
        device = backend.info()
        footprint = device.footprint(formats)
        program = MemoryPlan.of(self.model.size, footprint, total=0).weights
        program -= four_bit_saving(self.model, footprint, self.spec.find(FourBitWeights))
        if Scope.CARD in device.scope:
            program += stored.while_compiling
        free = store.free_bytes()
        if export + program > free:
            raise CacheError(
                f"Building {self.label} needs an estimated {gib(export + program)} in "
                f"{store.root}: {gib(export)} for the export and {gib(program)} to compile it. "
                f"Only {gib(free)} is free. Make room there, as with `vllm-qaic cache prune`, or "
                "set VLLM_CACHE_ROOT to a folder on a larger disk."
            )

    def _graph_without_weights(self) -> "ir.Model":
        from vllm_qaic.export.exporter import trace_without_weights

        graph = trace_without_weights(
            self.checkpoint.config, self.spec.task, isinstance(self.spec, ChunkedSpec)
        )
        apply_without_weights(graph, self.spec, self.model)
        check_graph(graph, self.spec.specialisations())
        return graph

    def _export(self) -> Entry:
        def write(folder: Path) -> None:
            # The tracer takes seconds to import, which a warm start should not pay.
            from vllm_qaic.export.exporter import export

            logger.info("Exporting %s to ONNX.", self.label)
            in_chunks = isinstance(self.spec, ChunkedSpec)
            export(self.checkpoint, self._positions(), folder, self.spec.task, in_chunks)

        return self.store.get_or_build("exports", self._export_key(), write, label=self.label)

    def _positions(self) -> int:
        if self.spec.task == "encode":
            return MAX_GRID_SIDE
        return table_positions(self.checkpoint.config, self.spec.ctx_len)

    def _export_key(self) -> dict[str, JSON]:
        return {
            **exporter_identity(),
            "task": self.spec.task,
            "in_chunks": isinstance(self.spec, ChunkedSpec),
            "checkpoint": self.checkpoint.identity(self.store),
            "positions": self._positions(),
        }

    def _program_key(self, backend: Backend) -> dict[str, JSON]:
        return {
            "export": self.store.digest(self._export_key()),
            "backend": backend.name,
            "tools": backend.identity(),
            "spec": self.spec.to_json(),
        }
