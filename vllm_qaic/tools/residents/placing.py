"""Plan each model of a file, and divide a card or this host among them."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.card import CardBackend
from vllm_qaic.backends.card.chips import list_chips, named_chips
from vllm_qaic.config import parse_config
from vllm_qaic.config.schema import Purpose
from vllm_qaic.config.visible_devices import VARIABLE
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.cost.memory import USABLE_SHARE
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.errors import ConfigError
from vllm_qaic.frontend.arguments import settings_of
from vllm_qaic.frontend.problems import quietly
from vllm_qaic.tools.residents.advice import refusal
from vllm_qaic.tools.residents.division import Host, Share, divide
from vllm_qaic.tools.residents.model import Model
from vllm_qaic.tools.sizing.dry_run import card_device

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs


class NoRoomError(ConfigError):
    """The models do not fit together."""


@contextlib.contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set these for the block. The plugin takes an empty one for one that is not set."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def place(
    engines: Mapping[str, "EngineArgs"],
    resident: Sequence[str],
    card: str | None = None,
    cards: int = 1,
) -> dict[str, Share]:
    """Each alias's share of so many cards, or with no `card` of this host's idle chips."""
    named = [settings_of(own).chips.device_group or () for own in engines.values()]
    device, memory = _of_cards(card, cards) if card else _of_this_host({*sum(named, ())})
    # The variable names the chips of them all.
    with variables({VARIABLE: ""}), quietly():
        models = {a: Model(a, own, device, resident) for a, own in engines.items()}
        for alias, model in models.items():
            if not card and (hidden := set(model.tenant.chips) - memory.keys()):
                raise ConfigError(
                    f"{alias}'s device_group has chip {min(hidden)}, and this host shows only "
                    f"{sorted(memory)}. Change it, or {VARIABLE}."
                )
        taken = {chip for model in models.values() for chip in model.other_chips}
        usable = {chip: int(USABLE_SHARE * memory[chip]) for chip in memory.keys() - taken}
        host = Host(usable, device.cores)
        if (shares := divide([own.tenant for own in models.values()], host)) is None:
            raise NoRoomError(refusal(models, host))
    return shares


def _of_cards(card: str, count: int) -> tuple[DeviceInfo, dict[int, int]]:
    product = PRODUCTS[card]
    return card_device(card), dict.fromkeys(range(count * product.chips), product.memory)


def _of_this_host(named: set[int]) -> tuple[DeviceInfo, dict[int, int]]:
    config = parse_config(None, quantization=None, kv_cache_dtype="auto")
    backend = select_backend(config.updated(purpose=Purpose.FRONTEND, num_devices=None))
    device = backend.info()
    if not device.cores:
        return device, {0: device.host_memory}
    if not isinstance(backend, CardBackend):
        visible = config.chips.device_group or range(PRODUCTS[config.device.card].chips)
        return device, dict.fromkeys(visible, device.chip_memory)
    listed = list_chips(backend.sdk)
    idle = [] if config.chips.device_group else [chip for chip in listed if chip.idle]
    chips = named_chips(listed, sorted(named), together=1) + idle
    return device, {chip.id: chip.memory for chip in chips}
