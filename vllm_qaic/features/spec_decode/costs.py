"""What a program's runs cost, for choosing how many tokens to draft."""

import time
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from vllm_qaic.backends.protocol import Device
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.shape import Shape
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row

_MEASURED_TOKENS = (1, 2, 4, 8, 24)


class RunCosts(Protocol):
    """The seconds of one program's runs."""

    # Whether one run gives all of a row's drafts.
    drafts_at_once: bool = False

    def decode(self, rows: int) -> float:
        """One token for each of so many rows."""

    def verify(self, rows: int, drafts: np.ndarray) -> np.ndarray:
        """The same, for each of several totals of drafts."""

    def prefill(self, tokens: int) -> float:
        """So many tokens of one row."""


class ShapeCosts(RunCosts):
    """For a device that computes its padding, so that a run costs what its shape does."""

    def __init__(self, cheapest_first: Mapping[Shape, float]) -> None:
        self._seconds = {s: t for s, t in cheapest_first.items() if s.has_one_row_each}
        self._chunk = max(shape.seq_len for shape in self._seconds)

    def decode(self, rows: int) -> float:
        """The cheapest shape that holds the rows."""
        return self._cheapest(rows, 1, several=False)

    def verify(self, rows: int, drafts: np.ndarray) -> np.ndarray:
        """One draft costs as much as all."""
        return np.full(len(drafts), self._cheapest(rows, 2, several=True))

    def prefill(self, tokens: int) -> float:
        """Whole chunks."""
        return -(-tokens // self._chunk) * self._cheapest(1, self._chunk, several=False)

    def _cheapest(self, rows: int, tokens: int, several: bool) -> float:
        return min(
            seconds * -(-rows // shape.batch_size)
            for shape, seconds in self._seconds.items()
            if shape.seq_len >= tokens and (shape.num_logits > 1) == several
        )


class BlockCosts(RunCosts):
    """For a block draft: the seconds of a run by its rows, from 1 on, and of a context token."""

    drafts_at_once = True

    def __init__(self, by_rows: Sequence[float], each_token: float) -> None:
        self._by_rows = by_rows
        self._each_token = each_token

    def decode(self, rows: int) -> float:
        """One block for each of so many rows."""
        return self._by_rows[rows - 1]

    def verify(self, rows: int, drafts: np.ndarray) -> np.ndarray:
        """The same."""
        return np.full(len(drafts), self.decode(rows))

    def prefill(self, tokens: int) -> float:
        """In proportion."""
        return tokens * self._each_token


class MeasuredCosts(RunCosts):
    """For the simulator, which computes only real tokens. Making it times a few runs in slot 0."""

    def __init__(self, device: Device, cheapest_first: Mapping[Shape, float]) -> None:
        spec = device.spec
        scores_each = any(shape.num_logits > 1 for shape in spec.shapes)
        most = min(spec.chunk, spec.ctx_len // 2) if scores_each else spec.slots
        self._tokens = sorted({min(count, max(1, most)) for count in _MEASURED_TOKENS})
        times = []
        for count in self._tokens:
            rows = [Row(slot, 0, [0], True) for slot in range(count)]
            if scores_each:
                rows = [Row(0, 0, [0] * count, True, every_token=True)]
            for row in rows:
                row.sampled = spec.find(DeviceSampler) is not None
            times.append(min(_seconds(device, rows, cheapest_first) for _ in range(3)))
        self._times = np.maximum.accumulate(times)
        # Beyond what was measured, each token costs what the last ones did.
        spans = np.diff([0, *self._tokens])
        self._slope = float(np.diff([0, *self._times])[-1] / spans[-1])

    def decode(self, rows: int) -> float:
        """The time of so many tokens."""
        return float(self.verify(rows, np.zeros(1))[0])

    def verify(self, rows: int, drafts: np.ndarray) -> np.ndarray:
        """The time of the rows' tokens and their drafts."""
        beyond = np.maximum(0, rows + drafts - self._tokens[-1])
        return np.interp(rows + drafts, self._tokens, self._times) + self._slope * beyond

    def prefill(self, tokens: int) -> float:
        """The same. It is too high, as a prompt's tokens get no logits."""
        return self.decode(tokens) if tokens else 0.0


def _seconds(device: Device, rows: list[Row], cheapest_first: Mapping[Shape, float]) -> float:
    started = time.perf_counter()
    device.run(pack_rows(rows, device.spec, cheapest_first)[0])
    return time.perf_counter() - started
