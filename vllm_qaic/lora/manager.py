"""Load adapters into the device's retained state, and point each row at its own."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.backends.protocol import Device, Transfer
from vllm_qaic.batching.protocols import InputProvider
from vllm_qaic.batching.request import Request
from vllm_qaic.batching.request_data import adapter_of
from vllm_qaic.batching.row import RequestRow
from vllm_qaic.errors import AdapterError
from vllm_qaic.graph import names
from vllm_qaic.lora.snapshots import read_snapshot
from vllm_qaic.lora.validator import AdapterValidator, BuiltInValidator
from vllm_qaic.store import is_intact

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.sched.output import SchedulerOutput


class LoraManager(InputProvider):
    """Keeps the most recently used adapters on the device, each at a LoRA index.

    Index 0 holds zeros, and so gives the base model. An adapter is known by the string that the
    validator gave for it: the folder of its snapshot, or its index in a program of the vendor's.
    """

    def __init__(
        self,
        device: Device,
        validator: AdapterValidator | BuiltInValidator | None,
        before_sleep: "LoraManager | None" = None,
    ) -> None:
        self._device = device
        self._validator = validator
        self._max_loras = device.spec.adapters.max_loras if device.spec.adapters else 0
        # The least recently used is first.
        self._indices: OrderedDict[str, int] = OrderedDict()
        # By vLLM's ids.
        self.loaded: dict[int, str] = before_sleep.loaded if before_sleep else {}
        self._pinned: set[int] = before_sleep._pinned if before_sleep else set()
        # The request that named each adapter, from which a damaged snapshot is made again.
        self._sources: dict[str, LoRARequest] = before_sleep._sources if before_sleep else {}
        if self._max_loras:
            self._write(0, None)
            self._load(self._pinned_adapters())

    def update(self, scheduled: "SchedulerOutput", requests: Mapping[str, Request]) -> None:
        """A request's adapter counts as loaded, and keeps its prefixes apart from others'."""
        for new in scheduled.scheduled_new_reqs:
            if adapter := adapter_of(new.sampling_params):
                self._remember(adapter, new.lora_request)
                requests[new.req_id].salt = hash(adapter)

    def capacity(self, rows: Sequence[RequestRow]) -> int:
        """The rows' adapters must all be on the device at once, beside the pinned ones."""
        needed = self._pinned_adapters()
        for count, row in enumerate(rows if self._max_loras else ()):
            if adapter := adapter_of(row.request.params):
                needed.add(adapter)
                if len(needed) > self._max_loras:
                    return count
        return len(rows)

    def prepare(self, rows: Sequence[RequestRow]) -> None:
        """Queue a write for each adapter that the device lacks."""
        self._load(adapter_of(row.request.params) for row in rows)

    def fill(self, row: RequestRow) -> None:
        """Set the row's `lora_ids`."""
        if adapter := adapter_of(row.request.params):
            row.extras[names.LORA_IDS] = self._indices[adapter] if self._max_loras else int(adapter)

    def add(self, lora_request: "LoRARequest") -> None:
        """Check an adapter, and write it to the device."""
        adapter = self._validate(lora_request)
        self._remember(adapter, lora_request)
        self._load([adapter])

    def remove(self, lora_id: int) -> bool:
        """Make an adapter the first to be overwritten. False if none has this id."""
        self._pinned.discard(lora_id)
        adapter = self.loaded.pop(lora_id, None)
        if adapter is not None and adapter in self._indices:
            self._indices.move_to_end(adapter, last=False)
        return adapter is not None

    def pin(self, lora_id: int) -> None:
        """Keep an adapter on the device until it is removed."""
        if lora_id not in self.loaded:
            raise AdapterError(f"No adapter with the id {lora_id} is loaded.")
        if self._max_loras and len(self._pinned | {lora_id}) >= self._max_loras:
            raise AdapterError(
                f"Of max_loras={self._max_loras}, one must stay free for other adapters."
            )
        self._pinned.add(lora_id)
        self._load([self.loaded[lora_id]])

    def _remember(self, adapter: str, lora_request: "LoRARequest") -> None:
        self.loaded[lora_request.lora_int_id] = adapter
        self._sources[adapter] = lora_request

    def _load(self, adapters: Iterable[str | None]) -> None:
        wanted = dict.fromkeys(filter(None, adapters))
        for adapter in wanted if self._max_loras else ():
            if adapter not in self._indices:
                index = len(self._indices) + 1
                if index > self._max_loras:
                    staying = self._pinned_adapters() | wanted.keys()
                    evicted = next(old for old in self._indices if old not in staying)
                    index = self._indices.pop(evicted)
                self._write(index, Path(adapter))
                self._indices[adapter] = index
            self._indices.move_to_end(adapter)

    def _pinned_adapters(self) -> set[str]:
        return {self.loaded[lora_id] for lora_id in self._pinned}

    def _validate(self, lora: "LoRARequest") -> str:
        if self._validator is None:
            raise AdapterError("LoRA is not enabled. Set enable_lora=True.")
        return self._validator.validate(lora.lora_name, lora.lora_path, lora.base_model_name)

    def _write(self, index: int, snapshot: Path | None) -> None:
        if snapshot and not is_intact(snapshot, snapshot.name):
            source = self._sources[str(snapshot)]
            if self._validate(source) != str(snapshot):
                raise AdapterError(f"{snapshot} is damaged, and {source.lora_path} has changed.")
        arrays = read_snapshot(snapshot, self._device.signature)
        self._device.submit([Transfer(index, 0, arrays, upload=True)])
