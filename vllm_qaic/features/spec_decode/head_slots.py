"""Keep a draft head's KV cache in step with its target's, slot for slot."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from vllm_qaic.backends.protocol import Device, Result, Run, Transfer, Work
from vllm_qaic.graph.signature import Signature

_SUFFIX = ".head"


class TargetWithHead(Device):
    """The target's device, whose state seems to include the head's KV cache.

    So the prefix cache saves and restores both. The head can only follow once a step has been
    sampled, so its share of the work is kept, in order, for `take_done`.
    """

    def __init__(self, target: Device, head: Device) -> None:
        self._target = target
        self.spec = target.spec
        self.transfer_fault = target.transfer_fault or head.transfer_fault
        self._head_names = {name + _SUFFIX: name for name in head.signature.states}
        states = {name: head.signature.states[own] for name, own in self._head_names.items()}
        self.signature = Signature(target.signature.inputs, {**target.signature.states, **states})
        self._queued: deque[Work] = deque()
        self._states: deque[np.ndarray] = deque()

    def submit(self, work: Sequence[Work]) -> None:
        """Queue the target's share of the work, and keep the head's."""
        targets: list[Work] = []
        for item in work:
            if isinstance(item, Run):
                targets.append(item)
                self._queued.append(item)
                continue
            names = self._head_names
            if arrays := {n: array for n, array in item.arrays.items() if n not in names}:
                targets.append(dataclasses.replace(item, arrays=arrays))
            if arrays := {names[n]: array for n, array in item.arrays.items() if n in names}:
                self._queued.append(dataclasses.replace(item, arrays=arrays))
        self._target.submit(targets)

    def collect(self, runs: int) -> list[Result]:
        """Wait for the target's oldest `runs` Runs."""
        results = self._target.collect(runs)
        self._states += (result.hidden for result in results if result.hidden is not None)
        return results

    def take_done(self) -> Iterator[Transfer | tuple[Run, np.ndarray]]:
        """The runs that were collected, with their hidden states, and the head's transfers."""
        while self._states:
            item = self._queued.popleft()
            yield (item, self._states.popleft()) if isinstance(item, Run) else item

    def check_health(self) -> None:
        """Raise a DeviceError if the target can no longer run."""
        self._target.check_health()

    def close(self) -> None:
        """Release the target's device."""
        self._target.close()
