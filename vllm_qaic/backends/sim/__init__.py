"""The simulator: the exported graph, rewritten for speed, on onnxruntime."""

from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.backends.memory import DeviceMemory, host_memory, threads_for
from vllm_qaic.backends.protocol import Backend, Device, Encoder
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.tables import Scope
from vllm_qaic.cost.device import DeviceInfo, Footprint
from vllm_qaic.graph.microscaling import MXFP6_BYTES
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec, Spec
from vllm_qaic.store import JSON

if TYPE_CHECKING:
    import onnx_ir as ir


class SimBackend:
    """The back end that serves on the CPU, with kernels of its own and no padding."""

    name = "sim"
    arithmetic = "float32 (int8 in MXFP6 matmuls)"
    chips = 1
    replica = 0

    def __init__(self, config: QaicConfig) -> None:
        self._config = config
        why = f"no SDK in {config.device.sdk_dir}, so " if config.device.backend == "auto" else ""
        self.summary = f"{why}the CPU simulates the card"

    def identity(self) -> dict[str, JSON]:
        """The versions that key its programs in the cache."""
        return {"onnxruntime": version("onnxruntime")}

    def info(self) -> DeviceInfo:
        """The host. An element is at most float32, MXFP6, or bfloat16 for an MXINT8 cache."""
        footprints = Footprint(4, 4, 4), Footprint(MXFP6_BYTES, 4, 2)
        return DeviceInfo(self.name, Scope.ANY, *footprints, host_memory().total, pads=False)

    def memory(self) -> DeviceMemory:
        """The host's memory."""
        return host_memory()

    def share(self, cores: int, host: Backend | None) -> None:
        """Do nothing, since all programs run on the host's cores in turn."""

    def compile(self, model: "ir.Model", spec: Spec, folder: Path) -> None:
        """Rewrite the graph for the kernels, and save it in `folder`."""
        from vllm_qaic.backends.sim.compiler import compile_encoder, compile_program

        if isinstance(spec, EncoderSpec):
            compile_encoder(model, spec, folder)
        else:
            compile_program(model, spec, folder)

    def load(self, folder: Path, spec: ProgramSpec, transfers: bool = True) -> Device:
        """Load a decoder's program on onnxruntime."""
        from vllm_qaic.backends.sim.device import SimDevice

        return SimDevice(folder, spec, threads_for(self._config))

    def load_encoder(self, folder: Path, spec: EncoderSpec) -> Encoder:
        """Load a program with no state on onnxruntime."""
        from vllm_qaic.backends.sim.encoder import SimEncoder

        return SimEncoder(folder, spec, threads_for(self._config))
