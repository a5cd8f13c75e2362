"""The simulator: the exported graph, rewritten for speed, on onnxruntime."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from vllm_qaic.backends.memory import DeviceMemory, host_memory
from vllm_qaic.backends.protocol import Device, Footprint, ProgramSpec
from vllm_qaic.config import QaicConfig

# Raise this with any change to the programs that `compile` writes.
REVISION = 1


class SimBackend:
    name = "sim"

    def __init__(self, config: QaicConfig) -> None:
        self._config = config
        self.arithmetic = "int8 matmuls, the rest float32" if config.mxfp6 else "float32"

    def identity(self) -> dict[str, Any]:
        return {"revision": REVISION, "onnxruntime": version("onnxruntime")}

    def footprint(self) -> Footprint:
        # A block of MXFP6 is 32 bytes, a scale and a sum. MXINT8 is rounded but kept as float32.
        return Footprint(matmul_weight=40 / 32 if self._config.mxfp6 else 4, other_weight=4, kv=4)

    def memory(self) -> DeviceMemory:
        return host_memory()

    def compile(self, graph: Path, spec: ProgramSpec, folder: Path) -> None:
        from vllm_qaic.backends.sim.compiler import compile_program

        compile_program(graph, spec, folder)

    def load(self, folder: Path, spec: ProgramSpec) -> Device:
        from vllm_qaic.backends.sim.device import SimDevice

        return SimDevice(folder, spec, self._config.max_cpu_threads)
