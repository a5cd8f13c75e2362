"""The reference: the graph that the card's compiler gets, run as it stands on onnxruntime."""

from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.backends.memory import DeviceMemory, host_memory, threads_for
from vllm_qaic.backends.protocol import (
    Backend,
    Device,
    Encoder,
    EncoderSpec,
    Footprint,
    ProgramSpec,
    Spec,
    specialisations,
)
from vllm_qaic.config import QaicConfig
from vllm_qaic.graph.passes.precision import float32_outputs, read_float32_list
from vllm_qaic.store import JSON

if TYPE_CHECKING:
    import onnx_ir as ir

# Raise this with any change to the programs that `compile` writes.
REVISION = 4


class ReferenceBackend:
    """The back end that checks the card's graph: slow, padded, and strict about unset state."""

    name = "reference"
    summary = "the CPU runs the card's graph, padding included"
    chips = 1
    can_transfer = True
    computes = True
    replica = 0

    def __init__(self, config: QaicConfig) -> None:
        self._config = config
        self.arithmetic = "float32, rounded to fp16" if config.reference_fp16 else "float32"
        listing = config.compiler.node_precision_info
        self._float32_nodes = read_float32_list(listing) if listing else []
        self._with_marked = listing is not False

    def identity(self) -> dict[str, JSON]:
        """The versions and precision options that key its programs in the cache."""
        return {
            "revision": REVISION,
            "onnxruntime": version("onnxruntime"),
            "fp16": self._config.reference_fp16,
            "float32_nodes": [self._float32_nodes, self._with_marked],
        }

    def footprint(self) -> Footprint:
        """Bytes for each element: all is float32."""
        # A run makes a new cache while it holds the old one.
        return Footprint(matmul_weight=4, other_weight=4, kv=8)

    def memory(self) -> DeviceMemory:
        """The host's memory."""
        return host_memory()

    def share_with(self, guest: Backend, parts: int = 2) -> bool:
        """A second program always shares the host."""
        return True

    def compile(self, model: "ir.Model", spec: Spec, folder: Path) -> None:
        """Finalise the graph as for a card, and write it with the card's number formats."""
        from vllm_qaic.backends.reference.semantics import Numerics, write_executable
        from vllm_qaic.graph.editor import states_of
        from vllm_qaic.graph.passes.finalise import finalise

        finalise(model, specialisations(spec))
        states = states_of(model.graph)
        caches = [name for name, kind in states.items() if kind.is_kv]
        numerics = Numerics(
            mxfp6=spec.mxfp6,
            mxint8=frozenset(caches if isinstance(spec, ProgramSpec) and spec.mxint8_kv else ()),
            fp16=self._config.reference_fp16,
            float32_nodes=frozenset(float32_outputs(model, self._float32_nodes, self._with_marked)),
        )
        write_executable(model, numerics, folder)

    def load(self, folder: Path, spec: ProgramSpec, transfers: bool = True) -> Device:
        """Load a decoder's program on onnxruntime."""
        from vllm_qaic.backends.reference.device import ReferenceDevice

        return ReferenceDevice(folder, spec, threads_for(self._config))

    def load_encoder(self, folder: Path, spec: EncoderSpec) -> Encoder:
        """Load a program with no state on onnxruntime."""
        from vllm_qaic.backends.reference.device import ReferenceEncoder

        return ReferenceEncoder(folder, spec, threads_for(self._config))
