"""Which adapter each of the device's places holds. Place 0 is all zeros: the base model."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from vllm_qaic.backends.protocol import Device, Transfer
from vllm_qaic.errors import AdapterError
from vllm_qaic.lora.snapshots import read_snapshot
from vllm_qaic.lora.validator import AdapterDoor, BuiltInDoor
from vllm_qaic.store import is_intact

_T = TypeVar("_T")


class Adapters:
    """An adapter is known by what the door gave for it, and the base model by None."""

    def __init__(
        self,
        device: Device,
        door: AdapterDoor | BuiltInDoor | None = None,
        before_sleep: "Adapters | None" = None,
    ) -> None:
        self._device, self._door = device, door
        # The request that named each adapter, from which a damaged snapshot is made again.
        self.sources: dict[str, Any] = before_sleep.sources if before_sleep else {}
        self._count = device.spec.adapters.places if device.spec.adapters else 0
        # The least recently used is first.
        self._places: OrderedDict[str, int] = OrderedDict()
        # By vLLM's ids.
        self.loaded: dict[int, str] = before_sleep.loaded if before_sleep else {}
        self._pinned: set[int] = before_sleep._pinned if before_sleep else set()
        if self._count:
            self._write(0, None)
            self.place(self._pinned_adapters())

    def waves(self, items: Iterable[_T], key: Callable[[_T], str | None]) -> Iterator[list[_T]]:
        """Cut `items`, in order, into lists whose adapters all fit on the device at once."""
        wave: list[_T] = []
        needed = self._pinned_adapters()
        for item in items:
            if self._count and (adapter := key(item)) and adapter not in needed:
                if len(needed) >= self._count:
                    yield wave
                    wave, needed = [], self._pinned_adapters()
                needed.add(adapter)
            wave.append(item)
        yield wave

    def place(self, adapters: Iterable[str | None]) -> dict[str | None, int]:
        """Queue a write for each that the device lacks. Gives their values of `lora_ids`."""
        wanted = dict.fromkeys(filter(None, adapters))
        if not self._count:
            return {None: 0} | {adapter: int(adapter) for adapter in wanted}
        for adapter in wanted:
            if adapter not in self._places:
                place = len(self._places) + 1
                if place > self._count:
                    keep = self._pinned_adapters() | wanted.keys()
                    place = self._places.pop(next(old for old in self._places if old not in keep))
                self._write(place, Path(adapter))
                self._places[adapter] = place
            self._places.move_to_end(adapter)
        return {None: 0} | {adapter: self._places[adapter] for adapter in wanted}

    def add(self, lora_request: Any) -> None:
        adapter = self.loaded[lora_request.lora_int_id] = self._admit(lora_request)
        self.sources[adapter] = lora_request
        self.place([adapter])

    def remove(self, lora_id: int) -> bool:
        self._pinned.discard(lora_id)
        adapter = self.loaded.pop(lora_id, None)
        if adapter is not None and adapter in self._places:
            self._places.move_to_end(adapter, last=False)
        return adapter is not None

    def pin(self, lora_id: int) -> None:
        if lora_id not in self.loaded:
            raise AdapterError(f"No adapter with the id {lora_id} is loaded.")
        if self._count and len(self._pinned | {lora_id}) >= self._count:
            raise AdapterError(
                f"Of max_loras={self._count} places, one must stay free for other adapters."
            )
        self._pinned.add(lora_id)
        self.place([self.loaded[lora_id]])

    def _pinned_adapters(self) -> set[str]:
        return {self.loaded[lora_id] for lora_id in self._pinned}

    def _admit(self, lora: Any) -> str:
        if self._door is None:
            raise AdapterError("LoRA is not enabled. Set enable_lora=True.")
        return self._door.admit(lora.lora_name, lora.lora_path, lora.base_model_name)

    def _write(self, place: int, snapshot: Path | None) -> None:
        if snapshot and not is_intact(snapshot, snapshot.name):
            source = self.sources[str(snapshot)]
            if self._admit(source) != str(snapshot):
                raise AdapterError(f"{snapshot} is damaged, and {source.lora_path} has changed.")
        arrays = read_snapshot(snapshot, self._device.retained)
        self._device.submit([Transfer(place, 0, arrays, upload=True)])
