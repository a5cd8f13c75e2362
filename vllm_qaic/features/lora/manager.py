"""Load adapters into the device's retained state, and point each row at its own."""

import logging
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from safetensors import SafetensorError

from vllm_qaic.backends.protocol import Device, Transfer
from vllm_qaic.errors import AdapterError
from vllm_qaic.features.lora.snapshots import read_snapshot
from vllm_qaic.features.lora.validator import AdapterValidator, BuiltInValidator
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.runtime.batching.protocols import InputProvider
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.request_data import adapter_of
from vllm_qaic.runtime.batching.row import RequestRow
from vllm_qaic.store import is_intact, recorded_digests

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.sched.output import SchedulerOutput

logger = logging.getLogger(f"vllm.{__name__}")


class _Source(NamedTuple):
    """What is needed to make an adapter's snapshot again, and to know that it is the same."""

    lora_request: "LoRARequest"
    digests: list[str] | None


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
        self._max_loras = (device.spec.find(Adapters) or Adapters()).max_loras
        # The least recently used is first.
        self._indices: OrderedDict[str, int] = OrderedDict()
        # By vLLM's ids.
        self.loaded: dict[int, str] = before_sleep.loaded if before_sleep else {}
        self._pinned: set[int] = before_sleep._pinned if before_sleep else set()
        self._sources: dict[str, _Source] = before_sleep._sources if before_sleep else {}
        if self._max_loras:
            self._write(0, read_snapshot(None, device.signature))
            self._load(self._pinned_adapters())

    def update(self, scheduled: "SchedulerOutput", requests: Mapping[str, Request]) -> None:
        """Count each new request's adapter as loaded, and salt the request's prefixes with it."""
        for new in scheduled.scheduled_new_reqs:
            if adapter := adapter_of(new.sampling_params):
                self._remember(adapter, new.lora_request)
                requests[new.req_id].salt = hash(adapter)

    def capacity(self, rows: Sequence[RequestRow]) -> int:
        """How many of the first rows have adapters that fit beside the pinned ones."""
        needed = self._pinned_adapters()
        for count, row in enumerate(rows if self._max_loras else ()):
            if adapter := adapter_of(row.request.params):
                needed.add(adapter)
                if len(needed) > self._max_loras:
                    return count
        return len(rows)

    def prepare(self, rows: Sequence[RequestRow]) -> None:
        """Queue a write for each adapter that the device lacks, or else fail its requests."""
        errors = self._load(adapter_of(row.request.params) for row in rows)
        for row in rows if errors else ():
            if adapter := adapter_of(row.request.params):
                row.request.error = errors.get(adapter, row.request.error)

    def fill(self, row: RequestRow) -> None:
        """Set the row's `lora_ids`."""
        if adapter := adapter_of(row.request.params):
            row.extras[names.LORA_IDS] = self._indices[adapter] if self._max_loras else int(adapter)

    def add(self, lora_request: "LoRARequest") -> None:
        """Check an adapter, and write it to the device."""
        adapter = self._validate(lora_request)
        self._remember(adapter, lora_request)
        self._require(adapter)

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
        self._require(self.loaded[lora_id])
        self._pinned.add(lora_id)

    def _remember(self, adapter: str, lora_request: "LoRARequest") -> None:
        self.loaded[lora_request.lora_int_id] = adapter
        if self._max_loras:
            known = self._sources.get(adapter)
            digests = known.digests if known and known.digests else recorded_digests(Path(adapter))
            self._sources[adapter] = _Source(lora_request, digests)

    def _require(self, adapter: str) -> None:
        if errors := self._load([adapter]):
            raise AdapterError(errors[adapter])

    def _load(self, adapters: Iterable[str | None]) -> dict[str, str]:
        """Put adapters on the device. Returns the reason for each that could not be read."""
        wanted = dict.fromkeys(filter(None, adapters))
        errors = {}
        for adapter in wanted if self._max_loras else ():
            if adapter not in self._indices:
                try:
                    arrays = self._read(adapter)
                except (AdapterError, OSError, SafetensorError) as error:
                    name = self._sources[adapter].lora_request.lora_name
                    errors[adapter] = f"The cached copy of the adapter {name!r} is damaged. {error}"
                    logger.warning("%s", errors[adapter])
                    continue
                self._indices[adapter] = self._free_index(wanted.keys() | self._pinned_adapters())
                self._write(self._indices[adapter], arrays)
            self._indices.move_to_end(adapter)
        return errors

    def _free_index(self, staying: set[str]) -> int:
        if len(self._indices) < self._max_loras:
            return len(self._indices) + 1
        evicted = next(adapter for adapter in self._indices if adapter not in staying)
        return self._indices.pop(evicted)

    def _pinned_adapters(self) -> set[str]:
        return {self.loaded[lora_id] for lora_id in self._pinned}

    def _validate(self, lora: "LoRARequest") -> str:
        if self._validator is None:
            raise AdapterError("LoRA is not enabled. Set enable_lora=True.")
        return self._validator.validate(lora.lora_name, lora.lora_path, lora.base_model_name)

    def _read(self, adapter: str) -> dict[str, np.ndarray]:
        """An adapter's matrices, from a new snapshot if its own is damaged."""
        snapshot = Path(adapter)
        if not is_intact(snapshot, snapshot.name):
            lora_request, digests = self._sources[adapter]
            snapshot = Path(self._validate(lora_request))
            # Files that were only touched give the same matrices in another folder.
            has_same_matrices = digests is not None and digests == recorded_digests(snapshot)
            if str(snapshot) != adapter and not has_same_matrices:
                raise AdapterError(f"{lora_request.lora_path} has changed. Send the request again.")
        return read_snapshot(snapshot, self._device.signature)

    def _write(self, index: int, arrays: Mapping[str, np.ndarray]) -> None:
        self._device.submit([Transfer(index, 0, arrays, upload=True)])
