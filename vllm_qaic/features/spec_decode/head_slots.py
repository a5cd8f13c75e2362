"""Keep a draft head's KV cache in step with its target's, slot for slot."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.protocol import Device, Result, Run, Transfer, Work
from vllm_qaic.graph.signature import HEAD_SUFFIX, Signature


class Done(NamedTuple):
    """Work that the head has yet to follow."""

    item: Work
    # For a run: the target's states for each real token.
    states: np.ndarray | None
    # With paged KV: the block table that each of its slots had when it was queued.
    tables: Mapping[int, np.ndarray]


class TargetWithHead(Device):
    """The target's device, whose state seems to include the head's KV cache.

    So the prefix cache saves and restores both. The head can only follow once a step has been
    sampled, so its share of the work is kept, in order, for `take_done`.
    """

    def __init__(self, target: Device, head: Device) -> None:
        self._target = target
        self.spec = target.spec
        self.block_tables = target.block_tables
        self.transfer_fault = target.transfer_fault or head.transfer_fault
        self._head_names = {name + HEAD_SUFFIX: name for name in head.signature.states}
        states = {name: head.signature.states[own] for name, own in self._head_names.items()}
        self.signature = Signature(target.signature.inputs, {**target.signature.states, **states})
        self._queued: deque[Done] = deque()
        self._states: deque[np.ndarray] = deque()

    def submit(self, work: Sequence[Work]) -> None:
        """Queue the target's share of the work, and keep the head's."""
        targets: list[Work] = []
        for item in work:
            if isinstance(item, Run):
                targets.append(item)
                self._keep(item, item.batch_index[item.lengths > 0, 0].tolist())
                continue
            names = self._head_names
            if arrays := {n: array for n, array in item.arrays.items() if n not in names}:
                targets.append(dataclasses.replace(item, arrays=arrays))
            if arrays := {names[n]: array for n, array in item.arrays.items() if n in names}:
                self._keep(dataclasses.replace(item, arrays=arrays), [item.slot])
        self._target.submit(targets)

    def collect(self, runs: int) -> list[Result]:
        """Wait for the target's oldest `runs` Runs."""
        results = self._target.collect(runs)
        self._states += (result.hidden for result in results if result.hidden is not None)
        return results

    def take_done(self) -> Iterator[Done]:
        """The runs that were collected, and the head's transfers up to the next run."""
        while self._queued and (self._states or isinstance(self._queued[0].item, Transfer)):
            done = self._queued.popleft()
            is_run = isinstance(done.item, Run)
            yield done._replace(states=self._states.popleft()) if is_run else done

    def _keep(self, item: Work, slots: list[int]) -> None:
        tables = self.block_tables
        copies = {} if tables is None else dict(zip(slots, tables[slots], strict=True))
        self._queued.append(Done(item, None, copies))

    def check_health(self) -> None:
        """Raise a DeviceError if the target can no longer run."""
        self._target.check_health()

    def close(self) -> None:
        """Release the target's device."""
        self._target.close()
