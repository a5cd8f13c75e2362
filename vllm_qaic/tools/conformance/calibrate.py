"""doctor --calibrate: time small programs on a card, and fit the cost model's constants."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from transformers import LlamaConfig

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.card import CardBackend
from vllm_qaic.backends.card.chips import boards_of, list_chips
from vllm_qaic.checkpoints.random_checkpoint import RandomCheckpoint
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Formats
from vllm_qaic.cost.calibration import Timing, calibration_file, fit, save_constants
from vllm_qaic.cost.products import PRODUCTS, Product, cards_with
from vllm_qaic.cost.timing import Placement, fitted_constants
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.shape import Shape
from vllm_qaic.models.measure import measure
from vllm_qaic.planner.shapes import decoder_spec
from vllm_qaic.program.build import Build
from vllm_qaic.store import Store
from vllm_qaic.tools.conformance.check import Check
from vllm_qaic.tools.conformance.timing import run_seconds
from vllm_qaic.tools.sizing.program_cost import ProgramCost


class Sizes(NamedTuple):
    """The sizes of a Llama with random weights."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int


# Its weights are several times a chip's own memory, even in MXFP6, so they come from DRAM.
WIDE = Sizes(8, 2048, 8192, 32768)
# Its time goes on the delays of a run and of each matmul.
NARROW = Sizes(32, 256, 256, 1024)
CONTEXT = 2048
# Each leans on another part: weights, KV, matmuls, the other operators, and the link to the host.
SHAPES = (
    Shape(1, 1, 1, 128),
    Shape(16, 1, 1, 256),
    Shape(16, 1, 1, CONTEXT),
    Shape(1, 128, 1, 160),
    Shape(1, 128, 1, CONTEXT - 32),
    Shape(1, 128, 128, 192),
)
# A card's own timings are far steadier than figures from several sources.
_NOISE = 0.01
_LARGEST_ERROR = 0.5


def calibrate(config: QaicConfig, card: str | None) -> Iterator[Check]:
    """Time the programs, save the constants, and report each beside the one that it replaces."""
    backend = select_backend(config)
    if not isinstance(backend, CardBackend):
        raise ConfigError(f"--calibrate times a card, and the back end is {backend.name}.")
    boards = boards_of(list_chips(backend.sdk))
    board = next(chips for chips in boards if any(_may_use(config, chip.id) for chip in chips))
    card = card or next(iter(cards_with(board[0].cores, len(board))), None)
    if card is None:
        raise ConfigError(f"No known card has chips of {board[0].cores} cores. Give --card.")
    file = calibration_file(card)
    file.parent.mkdir(parents=True, exist_ok=True)

    idle = [chip.id for chip in list_chips(backend.sdk) if chip.idle and _may_use(config, chip.id)]
    if not idle:
        raise ConfigError("--calibrate needs an idle chip. Stop the programs that use them.")
    programs = [(WIDE, 1, False), (WIDE, 1, True), (NARROW, 1, False)]
    if (chips := next(count for count in (4, 2, 1) if count <= len(idle))) > 1:
        programs += [(WIDE, chips, False), (NARROW, chips, False)]
    timings: list[Timing] = []
    with tempfile.TemporaryDirectory(prefix="vllm-qaic-") as folder:
        for number, (sizes, count, mxfp6) in enumerate(programs, 1):
            print(f"Timing program {number} of {len(programs)}.", file=sys.stderr, flush=True)
            group = config.chips.device_group and tuple(idle[:count])
            own = config.updated(formats=Formats(mxfp6), num_devices=count, device_group=group)
            timings += _time_program(own, sizes, PRODUCTS[card], Path(folder))

    before = fitted_constants()
    constants = fit(timings, _NOISE, before)
    worst = max(abs(timing.estimate(constants) / timing.seconds - 1) for timing in timings)
    found = f"the estimates of {len(timings)} timed runs are within {worst:.0%}"
    if worst > _LARGEST_ERROR:
        yield Check("calibration", "fail", f"{found}, so nothing was saved. Is the host busy?")
        return
    save_constants(card, constants, backend.sdk.release)
    for name, old, new in zip(constants._fields, before, constants, strict=True):
        if chips == 1 and name in ("link_bytes_per_s", "exchange_s"):
            yield Check(name, "skipped", f"it needs two idle chips, so {old:.3g} stays")
        else:
            yield Check(name, "pass", f"{new:.3g}, where published figures give {old:.3g}")
    yield Check("calibration", "pass", f"{found}. `plan --card {card}` now uses {file}")


def _may_use(config: QaicConfig, qid: int) -> bool:
    return not config.chips.device_group or qid in config.chips.device_group


def _time_program(config: QaicConfig, sizes: Sizes, product: Product, folder: Path) -> list[Timing]:
    model = LlamaConfig(**sizes._asdict(), num_attention_heads=16, num_key_value_heads=8)
    spec = decoder_spec(CONTEXT, max(shape.batch_size for shape in SHAPES), SHAPES, config.formats)
    backend = select_backend(config)
    assert isinstance(backend, CardBackend)
    checkpoint = RandomCheckpoint(folder, (), model)
    program = Build(checkpoint, measure(model), spec, Store(folder), "a model to time").program(
        backend
    )
    cost = ProgramCost(model)
    placement = Placement(product, backend.chips, mxfp6=config.formats.mxfp6)
    with closing(backend.load_unprobed(program.folder, spec)) as device:
        return [Timing(cost.work(s, CONTEXT), placement, run_seconds(device, s)) for s in SHAPES]
