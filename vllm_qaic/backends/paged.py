"""Present a program with paged KV as one with slots, so that no caller needs to tell them apart."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from vllm_qaic.backends.protocol import Device, Result, Run, Transfer, Work
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.signature import Indexing, Signature


class PagedDevice(Device):
    """Gives each run its rows' block tables, and turns a slice of a slot into ones of the pool."""

    block_tables: np.ndarray

    def __init__(self, device: Device) -> None:
        spec = device.spec
        pages = spec.find(Pages)
        assert pages is not None
        self._device = device
        self._block_size = pages.block_size
        self.spec = spec
        self.transfer_fault = device.transfer_fault
        pools = device.signature.states_with(Indexing.POSITION)
        self._pooled = pools.keys()
        slotted = {
            name: pool._replace(shape=(spec.slots, pool.shape[1], spec.ctx_len, pool.shape[3]))
            for name, pool in pools.items()
        }
        self.signature = Signature(device.signature.inputs, {**device.signature.states, **slotted})
        # At first the slots take the pool's blocks in turn.
        in_turn = np.arange(pages.table.width * spec.slots)
        self.block_tables = 1 + in_turn.reshape(-1, spec.slots).T % (pages.blocks - 1)

    def submit(self, work: Sequence[Work]) -> None:
        """Queue the work on the device."""
        self._device.submit([part for item in work for part in self._translate(item)])

    def collect(self, runs: int) -> list[Result]:
        """Wait for the oldest `runs` Runs."""
        return self._device.collect(runs)

    def check_health(self) -> None:
        """Raise a DeviceError if the device can no longer run."""
        self._device.check_health()

    def close(self) -> None:
        """Release the device."""
        self._device.close()

    def _translate(self, item: Work) -> Iterator[Work]:
        if isinstance(item, Run):
            tables = self.block_tables[item.batch_index[:, 0]]
            yield dataclasses.replace(item, extras={**item.extras, names.BLOCK_TABLE: tables})
        elif self._pooled.isdisjoint(item.arrays):
            yield item
        else:
            yield from self._slices(item)

    def _slices(self, transfer: Transfer) -> Iterator[Transfer]:
        """One transfer for each range of the slice that lies together in the pool."""
        tokens = np.arange(transfer.length(next(iter(transfer.arrays))))
        columns, offsets = np.divmod(transfer.start + tokens, self._block_size)
        in_pool = self.block_tables[transfer.slot, columns] * self._block_size + offsets
        for part in np.split(tokens, 1 + np.flatnonzero(np.diff(in_pool) != 1)):
            in_arrays = part if transfer.slot_mapping is None else transfer.slot_mapping[part]
            yield Transfer(0, int(in_pool[part[0]]), transfer.arrays, transfer.upload, in_arrays)


def with_slots(device: Device) -> Device:
    """The device itself, unless its program has paged KV."""
    return PagedDevice(device) if device.spec.find(Pages) else device
