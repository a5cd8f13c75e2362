"""The timed back end: it computes nothing, and takes as long as a card is estimated to."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from vllm_qaic.backends.memory import DeviceMemory, host_memory
from vllm_qaic.backends.protocol import Backend, Device, Encoder
from vllm_qaic.backends.timed.device import TimedDevice
from vllm_qaic.backends.timed.encoder import TimedEncoder, TimedRun
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.tables import Scope
from vllm_qaic.cost.calibration import constants_for
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.cost.graph_work import GraphWork, WorkCounter
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.cost.timing import Placement, run_time
from vllm_qaic.graph.editor import shape_at, states_of, static_dim
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.signature import Tensor, kind_of
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec, Spec
from vllm_qaic.store import JSON

if TYPE_CHECKING:
    import onnx_ir as ir

logger = logging.getLogger(f"vllm.{__name__}")

_FILE = "work.json"


class TimedBackend:
    """A card's published chips, on which a program is only the work of each of its shapes."""

    name = "timed"
    arithmetic = "none"
    replica = 0

    def __init__(self, config: QaicConfig) -> None:
        product = PRODUCTS[config.device.card]
        self._config = config
        self.chips = config.chips.count
        self._constants, _ = constants_for(config.device.card)
        self._placement = Placement.of(product, config)
        self.summary = f"the estimated timing of {self.chips} {product.title} chip(s)"

    def identity(self) -> dict[str, JSON]:
        """The card does not count, since its times are worked out as a program loads."""
        return {"chips": self.chips}

    def info(self) -> DeviceInfo:
        """The card's published chips."""
        card = self._placement.product.device(host_memory().total).within(
            self._config.chips.max_cores
        )
        return dataclasses.replace(card, name=self.name, scope=Scope.TIMED, computes=False)

    def memory(self) -> DeviceMemory:
        """The published memory of its chips, all of it free."""
        total = self._placement.product.memory * self.chips
        return DeviceMemory(total, total)

    def share(self, cores: int, host: Backend | None) -> None:
        """Time the arithmetic for so many cores."""
        self._placement = Placement.of(self._placement.product, self._config, cores)

    def compile(self, model: "ir.Model", spec: Spec, folder: Path) -> None:
        """Save the work of each shape, and the shapes of the retained state or of the outputs."""
        counter = WorkCounter(model)
        graph = model.graph
        saved: dict[str, object] = {"work": [*map(counter.count, spec.specialisations())]}
        if isinstance(spec, EncoderSpec):
            saved["tensors"] = [
                ({v.name: shape_at(v, own) for v in graph.inputs}, counter.output_shape(own))
                for own in spec.specialisations()
            ]
        else:
            states = states_of(graph)
            symbols = spec.symbols(spec.shapes[0])
            sampler = spec.find(DeviceSampler)
            saved["vocab_size"] = sampler.vocab_size if sampler else static_dim(graph.outputs[0], 2)
            saved["retained"] = {
                v.name: shape_at(v, symbols) for v in graph.inputs if v.name in states
            }
        (folder / _FILE).write_text(json.dumps(saved), encoding="utf-8")

    def load(self, folder: Path, spec: ProgramSpec, transfers: bool = True) -> Device:
        """Read the work of each shape. No weight is loaded, and no state is allocated."""
        saved, work = _read(folder, spec)
        retained = {}
        for name, shape in saved["retained"].items():
            is_narrow = spec.formats.mxint8_kv and kind_of(name).is_kv
            retained[name] = Tensor(tuple(shape), np.dtype(np.int8 if is_narrow else np.float16))
        return TimedDevice(
            spec, retained, work, self._placement, self._constants, saved["vocab_size"]
        )

    def load_encoder(self, folder: Path, spec: EncoderSpec) -> Encoder:
        """Read the work and the tensors of each shape."""
        saved, work = _read(folder, spec)
        runs = [
            TimedRun(inputs, output, sum(run_time(own, self._placement, self._constants)))
            for (inputs, output), own in zip(saved["tensors"], work.values(), strict=True)
        ]
        return TimedEncoder(spec, runs)


def _read(folder: Path, spec: Spec) -> tuple[dict[str, Any], dict[Shape, GraphWork]]:
    logger.warning("The timed back end runs no model: its answers are meaningless.")
    saved = json.loads((folder / _FILE).read_bytes())
    work = msgspec.convert(saved["work"], list[GraphWork])
    return saved, dict(zip(spec.shapes, work, strict=True))
