"""What the planner knows of a device."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_qaic.config.schema import ChipSettings, Formats
from vllm_qaic.config.tables import Scope


class Footprint(NamedTuple):
    """Bytes that one element takes on a device."""

    matmul_weight: float
    other_weight: float
    kv: float


@dataclass(frozen=True)
class DeviceInfo:
    """What kind of device a back end has. It holds for any number of chips, and any formats."""

    # The back end's name, for messages and for program.json. No rule reads it.
    name: str
    # The settings for devices that it makes use of.
    scope: Scope
    # Without and with the MX formats.
    plain: Footprint
    compressed: Footprint
    host_memory: int
    # Of one chip. Both are 0 if the programs run on the host.
    cores: int = 0
    chip_memory: int = 0
    # The chips that the main program would take now, if the host has any.
    chip_ids: tuple[int, ...] = ()
    # The id and the memory of each of the host's chips.
    host_chips: tuple[tuple[int, int], ...] = ()
    # The fp16 elements that a core's scratch memory holds, if it runs a card's graph.
    scratch: int = 0
    # Whether it computes the graph as it stands, padding included, and not by kernels of its own.
    pads: bool = True
    # Whether two forms of a layer use one copy of its weights.
    shares_weights: bool = True
    # Whether a slice of a slot can be copied to the host and back. That needs SDK 1.22.
    can_transfer: bool = True
    # Whether its compiler unpacks a 4-bit bank of experts. That needs SDK 1.22.8.
    unpacks_banks: bool = True
    # The release of its SDK, if it has one.
    sdk: str = ""
    # The compiler's name for its chips, if it has an SDK.
    hardware: str = ""
    # False if it only keeps time, and so needs no weights and holds no state.
    computes: bool = True

    def footprint(self, formats: Formats) -> Footprint:
        """The bytes of an element in these formats."""
        weights = self.compressed if formats.mxfp6 else self.plain
        return weights._replace(kv=(self.compressed if formats.mxint8_kv else self.plain).kv)

    def within(self, max_cores: int | None) -> "DeviceInfo":
        """The device, for an engine that may take only so many cores of each chip."""
        return replace(self, cores=min(self.cores, max_cores or self.cores))

    def chips(self, settings: ChipSettings) -> int:
        """How many chips a program is divided among."""
        return settings.count if self.cores else 1

    def memory(self, settings: ChipSettings) -> int:
        """The bytes that a program can have. It is divided evenly, so the smallest chip counts."""
        if not self.cores:
            return self.host_memory
        named = (size for qid, size in self.host_chips if qid in (settings.device_group or ()))
        return min(named, default=self.chip_memory) * settings.count
