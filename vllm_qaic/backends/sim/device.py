"""Run a simulator program."""

import json
from collections import deque
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np

from vllm_qaic.backends.protocol import Device, Result, Run, Transfer, Work
from vllm_qaic.backends.rules import check_work
from vllm_qaic.backends.sim.caches import Caches
from vllm_qaic.backends.sim.loading import open_program
from vllm_qaic.backends.sim.ort.session import Session
from vllm_qaic.backends.sim.packing import pack
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.hidden_states import HiddenStates
from vllm_qaic.graph.signature import Indexing, Signature
from vllm_qaic.graph.spec import ProgramSpec

# Runs are joined up to this many tokens. More would push the activations out of the CPU's cache.
_TOKENS_IN_A_PASS = 256


class SimDevice(Device):
    """A decoder's program on the simulator.

    It shares the host's cores, so it works only while the host waits for it.
    """

    def __init__(self, folder: Path, spec: ProgramSpec, threads: int) -> None:
        self.spec = spec
        session = open_program(folder, threads)
        self._session: Session | None = session
        facts = session.metadata
        self._vocab_size = int(facts["vocab_size"])
        self._longest_write = int(facts.get("longest_write", spec.ctx_len))
        self._caches = Caches(json.loads(facts["caches"]), json.loads(facts["states"]), spec.slots)
        self.signature = Signature.read(spec.inputs, self._caches.retained)
        session.bind(self._caches.arrays)
        self._queue: deque[Work] = deque()

    def submit(self, work: Sequence[Work]) -> None:
        """Queue work. No run is computed until `collect`."""
        self.check_health()
        check_work(work, self, self._vocab_size)
        self._queue += work
        # With no run ahead of them, transfers need not wait and hold their arrays.
        self.collect(0)

    def collect(self, runs: int) -> list[Result]:
        """Compute the oldest `runs` runs, joined into few passes, and the transfers among them."""
        self.check_health()
        results: list[Result] = []
        while self._queue and (len(results) < runs or isinstance(self._queue[0], Transfer)):
            if joined := self._take_runs(runs - len(results)):
                results += self._compute(joined)
            elif isinstance(transfer := self._queue.popleft(), Transfer):
                self._caches.apply(transfer)
        return results

    def check_health(self) -> None:
        """Raise a DeviceError if the simulator has been closed."""
        if self._session is None:
            raise DeviceError("The simulator has been closed.")

    def close(self) -> None:
        """Free the session and the state."""
        self._session = None
        self._caches.arrays.clear()

    def _take_runs(self, most: int) -> list[Run]:
        """Take from the queue up to `most` runs that one pass can compute.

        A pass writes the cache before it reads, so a slot may only go on from where it was.
        """
        joined: list[Run] = []
        starts: dict[int, int] = {}
        ends: dict[int, int] = {}
        tokens = 0
        while len(joined) < most and self._queue:
            if isinstance(run := self._queue[0], Transfer):
                if not joined or self._must_wait(run, ends):
                    break
                self._caches.apply(run)
                self._queue.popleft()
                continue
            rows = run.live_rows.values()
            if not run.shape.has_one_row_each:
                # The check below would take one sequence's rows for overwrites.
                if not joined:
                    joined.append(run)
                    self._queue.popleft()
                break
            tokens += sum(length for _, _, length in rows)
            overwrites = any(
                ends.get(slot, start) != start
                or start + length - starts.setdefault(slot, start) > self._longest_write
                for slot, start, length in rows
            )
            if joined and (overwrites or tokens > _TOKENS_IN_A_PASS):
                break
            ends.update((slot, start + length) for slot, start, length in rows)
            joined.append(run)
            self._queue.popleft()
        return joined

    def _must_wait(self, transfer: Transfer, slots: Container[int]) -> bool:
        """Whether the runs in these slots read or write what the transfer copies."""
        shared = self.signature.states_with(Indexing.ADAPTER)
        return transfer.slot in slots or not shared.keys().isdisjoint(transfer.arrays)

    def _compute(self, runs: list[Run]) -> list[Result]:
        inputs, counts = pack(runs, self.signature)
        given = self.spec.find(HiddenStates)
        outputs: dict[str, np.ndarray] = {
            names.LOGITS: np.empty((0, 1, self._vocab_size), np.float32),
            names.NEXT_TOKENS: np.zeros((sum(counts), 1, 1), np.int64),
            names.HIDDEN_STATES: np.empty((1, 0, given.width if given else 0), np.float32),
        }
        if inputs[names.INPUT_IDS].size:
            assert self._session
            outputs |= self._session.run(inputs)
        logits = outputs[names.LOGITS]
        tokens = outputs[names.NEXT_TOKENS]
        states: Sequence[np.ndarray | None] = [None] * len(runs)
        if given:
            ends = np.cumsum([run.lengths.sum() for run in runs[:-1]], dtype=int)
            states = np.split(outputs[names.HIDDEN_STATES][0], ends)
        results = []
        start = 0
        for run, count, own in zip(runs, counts, states, strict=True):
            rows = slice(start, start + count)
            width = 1 if run.shape.sampled else None
            results.append(Result(logits[rows, 0, :width], tokens[rows, 0, 0], own))
            start += count
        return results
