"""The reference: the graph that the card's compiler gets, run as it stands on onnxruntime."""

import logging
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from vllm_qaic.backends.memory import DeviceMemory, host_memory, threads_for
from vllm_qaic.backends.protocol import Backend, Device, Encoder
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.tables import Scope
from vllm_qaic.cost.device import DeviceInfo, Footprint
from vllm_qaic.cost.products import SCRATCH
from vllm_qaic.graph import names
from vllm_qaic.graph.precision import float32_outputs, listed_values, read_float32_list
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec, Spec
from vllm_qaic.store import JSON

if TYPE_CHECKING:
    import onnx_ir as ir

logger = logging.getLogger(f"vllm.{__name__}")


class ReferenceBackend:
    """The back end that checks the card's graph: slow, padded, and strict about unset state."""

    name = "reference"
    summary = "the CPU runs the card's graph, padding included"
    chips = 1
    replica = 0

    def __init__(self, config: QaicConfig) -> None:
        self._config = config
        self._is_fp16 = config.device.reference_fp16
        self.arithmetic = "float32, rounded to fp16" if self._is_fp16 else "float32"
        main = config.compiler.main_float32_list or config.compiler.node_precision_info
        # The list that the log offers. All of an engine's programs add to it.
        self._to_list = read_float32_list(main) if main else []

    def identity(self) -> dict[str, JSON]:
        """The versions and precision options that key its programs in the cache."""
        options = self._config.compiler
        return {
            "onnxruntime": version("onnxruntime"),
            "fp16": self._is_fp16,
            "float32_nodes": [listed_values(options), options.node_precision_info is not False],
        }

    def info(self) -> DeviceInfo:
        """The host, where all is float32."""
        # A run makes a new cache while it holds the old one.
        footprint = Footprint(matmul_weight=4, other_weight=4, kv=8)
        scope = Scope.REFERENCE | (Scope.REFERENCE_FP16 if self._is_fp16 else Scope.ANY)
        memory = host_memory().total
        return DeviceInfo(self.name, scope, footprint, footprint, memory, scratch=SCRATCH)

    def memory(self) -> DeviceMemory:
        """The host's memory."""
        return host_memory()

    def share(self, cores: int, host: Backend | None) -> None:
        """Add to the main program's list of overflows."""
        if isinstance(host, ReferenceBackend):
            self._to_list = host._to_list

    def compile(self, model: "ir.Model", spec: Spec, folder: Path) -> None:
        """Finalise the graph as for a card, and write it with the card's number formats."""
        from vllm_qaic.backends.reference.semantics import Numerics, write_executable
        from vllm_qaic.graph.editor import states_of
        from vllm_qaic.graph.finalise import finalise

        finalise(model, spec.specialisations())
        states = states_of(model.graph)
        caches = [name for name, kind in states.items() if kind.is_kv]
        numerics = Numerics(
            mxfp6=spec.formats.mxfp6,
            mxint8=frozenset(caches if spec.formats.mxint8_kv else ()),
            fp16=self._is_fp16,
            float32_nodes=frozenset(float32_outputs(model, self._config.compiler)),
        )
        write_executable(model, numerics, folder)

    def load(self, folder: Path, spec: ProgramSpec, transfers: bool = True) -> Device:
        """Load a decoder's program on onnxruntime."""
        from vllm_qaic.backends.reference.device import ReferenceDevice

        return ReferenceDevice(folder, spec, threads_for(self._config), self._report)

    def load_encoder(self, folder: Path, spec: EncoderSpec) -> Encoder:
        """Load a program with no state on onnxruntime."""
        from vllm_qaic.backends.reference.device import ReferenceEncoder

        return ReferenceEncoder(folder, spec, threads_for(self._config), self._report)

    def _report(self, overflows: list[str]) -> None:
        program = self._config.compiler.role
        named = [f"{program}:{name}" if program else name for name in overflows]
        self._to_list += [name for name in named if name not in self._to_list]
        logger.error(
            "These values overflow fp16, so their requests would fail on a card. They were kept "
            "in float32 here. Save this list to a file and name it in node_precision_info:\n%s",
            yaml.safe_dump({names.FLOAT32_NODES: self._to_list}),
        )
