"""The timed back end: it computes nothing, and takes as long as a card is estimated to."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from vllm_qaic.backends.memory import DeviceMemory
from vllm_qaic.backends.protocol import Backend, Device, EncoderSpec, Footprint, ProgramSpec, Spec
from vllm_qaic.backends.timed.device import TimedDevice
from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.calibration import constants_for
from vllm_qaic.cost.graph_work import GraphWork, WorkCounter
from vllm_qaic.cost.products import PRODUCTS, card_footprint, divide_cores
from vllm_qaic.cost.timing import Placement
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph.editor import shape_at, states_of, static_dim
from vllm_qaic.graph.signature import Tensor, kind_of
from vllm_qaic.store import JSON

if TYPE_CHECKING:
    import onnx_ir as ir

logger = logging.getLogger(f"vllm.{__name__}")

_FILE = "work.json"


class TimedBackend:
    """A card's published chips, on which a program is only the work of each of its shapes."""

    name = "timed"
    arithmetic = "none"
    can_transfer = True
    computes = False
    replica = 0

    def __init__(self, config: QaicConfig) -> None:
        product = PRODUCTS[config.card]
        stages = config.compiler.stages
        self._config = config
        self.chips = config.num_devices or 1
        config.compiler.require_even_stages(self.chips)
        self._constants, _ = constants_for(config.card)
        self._placement = Placement(product, self.chips, stages, config.mxfp6, config.mxint8_kv)
        self.summary = f"the estimated timing of {self.chips} {product.title} chip(s)"

    def identity(self) -> dict[str, JSON]:
        """The card does not count, since its times are worked out as a program loads."""
        return {"chips": self.chips}

    def footprint(self) -> Footprint:
        """A card's."""
        return card_footprint(self._placement.mxfp6, self._placement.mxint8_kv)

    def memory(self) -> DeviceMemory:
        """The published memory of its chips, all of it free."""
        return self._placement.product.free_memory(self.chips)

    def share_with(self, guest: Backend, parts: int = 2) -> bool:
        """Divide each chip's cores with a second program. False if that has its own chips."""
        assert isinstance(guest, TimedBackend)
        theirs = set(guest._config.device_group or ())
        if theirs and not theirs & set(self._config.device_group or range(self.chips)):
            return False
        total = self._placement.product.cores
        asked = (self._config.compiler.num_cores, guest._config.compiler.num_cores)
        for backend, cores in zip((self, guest), divide_cores(total, *asked, parts), strict=True):
            backend._placement = backend._placement._replace(core_share=cores / total)
        return True

    def compile(self, model: "ir.Model", spec: Spec, folder: Path) -> None:
        """Save the work of each shape, and the shapes of the retained state."""
        assert isinstance(spec, ProgramSpec)
        counter = WorkCounter(model)
        states = states_of(model.graph)
        symbols = spec.symbols(spec.shapes[0])
        retained = {v.name: shape_at(v, symbols) for v in model.graph.inputs if v.name in states}
        saved = {
            "vocab_size": spec.sampler.vocab_size
            if spec.sampler
            else static_dim(model.graph.outputs[0], 2),
            "retained": retained,
            "work": [counter.count(spec.symbols(shape)) for shape in spec.shapes],
        }
        (folder / _FILE).write_text(json.dumps(saved), encoding="utf-8")

    def load(self, folder: Path, spec: ProgramSpec, transfers: bool = True) -> Device:
        """Read the work of each shape. No weight is loaded, and no state is allocated."""
        logger.warning("The timed back end runs no model: its text is meaningless.")
        saved = json.loads((folder / _FILE).read_bytes())
        retained = {}
        for name, shape in saved["retained"].items():
            is_narrow = spec.mxint8_kv and kind_of(name).is_kv
            retained[name] = Tensor(tuple(shape), np.dtype(np.int8 if is_narrow else np.float16))
        work = {
            shape: GraphWork(*counts)
            for shape, counts in zip(spec.shapes, saved["work"], strict=True)
        }
        return TimedDevice(
            spec, retained, work, self._placement, self._constants, saved["vocab_size"]
        )

    def load_encoder(self, folder: Path, spec: EncoderSpec) -> NoReturn:
        """Refuse, as the planner has already."""
        _refuse("pooling")


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"VLLM_QAIC_BACKEND=timed does not support {what}.")
