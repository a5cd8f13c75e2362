"""A few runs that show what a newly loaded program does with its state.

A compile can succeed and not retain the KV cache, or misplace a slice, with no error. Logits differ
a little between shapes and slots in fp16, so each error is held against the distance between the
logits of two unrelated prompts.
"""

import numpy as np

from vllm_qaic.backends.feeds import one_row_run
from vllm_qaic.backends.protocol import Device, Transfer
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph.signature import Indexing

_PROMPT_LENGTH = 2
# Lost state gives at least 1, by the triangle inequality.
_RETENTION_LIMIT = 0.5
_SLICE_LIMIT = 0.25

_Arrays = dict[str, np.ndarray]


class LostState(DeviceError):
    """The program loses part of its state, so it is wrong even with no transfers."""


class Probe:
    """Checks of a loaded program, which raise DeviceError. Call them in their order here."""

    def __init__(self, device: Device, vocab_size: int) -> None:
        spec = device.spec
        self._device = device
        self._source = spec.slots - 1
        self._chunk = max(shape.seq_len for shape in spec.shapes if shape.num_logits == 1)
        self._length = min(_PROMPT_LENGTH, spec.ctx_len - 1, self._chunk - 1 or _PROMPT_LENGTH)
        # Spread over the vocabulary, away from the special tokens at its two ends.
        *tokens, self._next = (vocab_size * tenths // 10 for tenths in (1, 2, 3, 4, 5))
        self._prompts = (tokens[: self._length], tokens[2:][: self._length])
        self._after: list[np.ndarray] = []

    def check_host_written_state(self) -> None:
        """Check the state that runs only read. This leaves zeros where the other checks read."""
        if not (chosen := self._states(Indexing.STATIC, Indexing.ADAPTER)):
            return
        zeros = self._arrays(chosen)
        marked = {n: np.resize(np.arange(7).astype(a.dtype), a.shape) for n, a in zeros.items()}
        last = self._device.signature.states[chosen[0]].shape[0] - 1
        self._device.run([Transfer(0, 0, zeros, True), Transfer(last, 0, marked, True)])
        _require_equal(self._download(last, 0, self._arrays(chosen)), marked)
        self._device.run([Transfer(last, 0, zeros, True)])

    def check_retention(self) -> None:
        """Check that a prompt and then one more token give what both give in one run."""
        if not self._length:
            return
        slot = self._source
        together = [self._feed(slot, 0, [*prompt, self._next]) for prompt in self._prompts]
        for prompt in self._prompts:
            self._feed(slot, 0, prompt)
            self._after.append(self._decode(slot))
        if np.isnan(together).any():
            raise DeviceError(
                "its logits are not numbers. If the model overflows fp16, give "
                "node_precision_info; reference_fp16 finds the nodes"
            )
        error = sum(map(_distance, self._after, together))
        retained = error <= _RETENTION_LIMIT * _distance(*together)
        if self._chunk == 1:
            # No run takes two tokens, so all that shows is whether the prompt counts.
            retained = _distance(*self._after) > 0
        if not retained:
            raise DeviceError(
                "it does not retain its KV cache from one run to the next. Compile it again with "
                "mdts_mos=-1, or with fewer chips"
            )

    def check_slices(self) -> None:
        """Check that a prompt's state, copied to another slot, gives the same logits."""
        if not self._prompt_counts():
            return
        source = self._source
        caches = self._states(Indexing.POSITION, Indexing.RING)
        recurrent = self._states(Indexing.RECURRENT)
        # With no KV cache, only the recurrent state can show which slot a copy reached.
        compared = caches or recurrent
        earlier = self._download(source, 0, self._arrays(compared, self._length))
        self._feed(source, 0, self._prompts[0])
        state = self._arrays(caches, self._length) | self._arrays(recurrent)
        self._download(source, 0, state)
        # That run wrote just these positions, so a slice from elsewhere shows as one unchanged.
        stale = [n for n in caches if (_bytes(state[n]) == _bytes(earlier[n])).all((0, 2)).any()]
        if stale and stale == caches:
            raise DeviceError(
                f"a slice of {stale[0]} did not come from the slot and position asked for"
            )
        if stale:
            raise LostState(f"The program failed its check on the card: it loses {stale[0]}.")
        self._feed(0, 0, self._prompts[1])
        self._device.submit([Transfer(0, 0, state, upload=True)])
        error = _distance(self._decode(0), self._after[0])
        if not error <= _SLICE_LIMIT * _distance(*self._after):
            raise DeviceError("a prompt that was copied to the host and back gave other logits")
        if not caches:
            # That run has changed all of the state.
            self._device.submit([Transfer(0, 0, state, upload=True)])
        # An upload that ignored its slot would have passed so far.
        self._device.submit([Transfer(source, 0, earlier, upload=True)])
        for slot, held in {0: state, source: earlier}.items():
            _require_equal(self._download(slot, 0, self._arrays(compared, self._length)), held)

    def check_offsets(self) -> None:
        """Check that slices which start at position 1 agree with one that starts at 0."""
        if not (caches := self._states(Indexing.POSITION, Indexing.RING)):
            return
        if self._length < _PROMPT_LENGTH or not self._prompt_counts():
            raise DeviceError("the probe's prompts cannot show where a slice starts")
        both = self._download(0, 0, self._arrays(caches, 2))
        second = self._download(0, 1, self._arrays(caches, 1))
        _require_equal(second, {name: array[:, 1:] for name, array in both.items()})
        first = {name: array[:, :1] for name, array in both.items()}
        self._device.submit([Transfer(0, 1, first, upload=True)])
        twice = {name: array.repeat(2, axis=1) for name, array in first.items()}
        _require_equal(self._download(0, 0, self._arrays(caches, 2)), twice)

    def _prompt_counts(self) -> bool:
        return bool(self._after) and _distance(*self._after) > 0

    def _states(self, *indexings: Indexing) -> list[str]:
        return list(self._device.signature.states_with(*indexings))

    def _feed(self, slot: int, start: int, tokens: list[int]) -> np.ndarray:
        runs = [
            one_row_run(self._device.spec, slot, start + at, tokens[at : at + self._chunk])
            for at in range(0, len(tokens), self._chunk)
        ]
        return self._device.run(runs)[-1][0].copy()

    def _decode(self, slot: int) -> np.ndarray:
        return self._feed(slot, self._length, [self._next])

    def _arrays(self, chosen: list[str], length: int | None = None) -> _Arrays:
        states = self._device.signature.states
        return {name: np.zeros(*states[name].slice_of(length)) for name in chosen}

    def _download(self, slot: int, start: int, arrays: _Arrays) -> _Arrays:
        self._device.run([Transfer(slot, start, arrays, upload=False)])
        return arrays


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """The mean difference of two rows of logits, which may be infinite. NaN if either has one."""
    return float(np.abs(first.clip(-1e4, 1e4) - second.clip(-1e4, 1e4)).mean())


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).view(np.uint8)


def _require_equal(actual: _Arrays, expected: _Arrays) -> None:
    for name, array in actual.items():
        if not np.array_equal(_bytes(array), _bytes(expected[name])):
            raise DeviceError(f"a slice of {name} did not come back as it was written")
