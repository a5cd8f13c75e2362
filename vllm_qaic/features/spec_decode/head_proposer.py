"""Draft with a head that reads the target's hidden states: EAGLE-3, EAGLE or MTP."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from vllm_qaic.backends.protocol import Device, Result, Run, Transfer
from vllm_qaic.checkpoints.draft_head import find_head_checkpoint
from vllm_qaic.features.spec_decode.head_slots import TargetWithHead
from vllm_qaic.features.spec_decode.proposer import DraftChooser, Parts, Proposer, report_overflow
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.shape import Shape
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import RequestRow, Row
from vllm_qaic.runtime.sampling.kernel import MASKED
from vllm_qaic.runtime.sampling.overflow import has_overflowed, sampler_overflowed


@dataclass
class _Backlog:
    """Consecutive positions of a slot that the target has computed, and the head has not."""

    start: int
    # For each position, the token that follows it, and the target's states.
    tokens: list[int] = field(default_factory=list)
    states: list[np.ndarray] = field(default_factory=list)

    @property
    def stop(self) -> int:
        """The position after its last."""
        return self.start + len(self.tokens)


class HeadProposer(Proposer):
    """Runs the head token by token. A request has the same slot here as in the target.

    The target's states wait on the host until a draft is wanted, they fill a chunk, or the slot is
    copied. So a head that is not asked for drafts costs little.
    """

    def __init__(
        self,
        target: TargetWithHead,
        device: Device,
        cheapest_first: Mapping[Shape, float],
        choose: DraftChooser,
        target_ids: np.ndarray | None,
    ) -> None:
        """`target_ids` has the target's token for each of the head's logits, if those differ."""
        self.target = self._target = target
        self._is_sampled = device.spec.find(DeviceSampler) is not None
        self._device = device
        self._shapes = cheapest_first
        self._choose = choose
        self._target_ids = target_ids
        self._inputs = {given.name: given.width for given in device.spec.inputs}
        self._longest_step = max(
            s.seq_len for s in device.spec.shapes if s.batch_size == device.spec.slots
        )
        self._backlogs: dict[int, _Backlog] = {}

    def observe(self, rows: Sequence[RequestRow]) -> None:
        """Take the states of the positions that the step has settled, and repeat its copies."""
        by_slot = {row.slot: row for row in rows}
        for item in self._target.take_done():
            if isinstance(item, Transfer):
                self._catch_up(item.slot, leave=0)
                self._device.run([item])
            else:
                self._add(*item, by_slot)
        for slot in by_slot.keys() & self._backlogs.keys():
            if len(self._backlogs[slot].tokens) > self._device.spec.chunk:
                self._catch_up(slot, leave=1)

    def backlog(self, request: Request) -> int:
        """How many positions the head must compute before those of a usual step."""
        waiting = self._backlogs.get(request.slot) if request.slot is not None else None
        count = len(waiting.tokens) if waiting else 0
        return count if count > self._longest_step else 0

    def propose(self, requests: Sequence[Request], limits: Sequence[int]) -> list[list[int]]:
        """Run each request's backlog, which gives its first draft, and then draft from that."""
        drafts: list[list[int]] = [[] for _ in requests]
        rows = {}
        for at, request in enumerate(requests):
            assert request.slot is not None
            waiting = self._backlogs.get(request.slot)
            if limits[at] and waiting and waiting.tokens and waiting.stop == len(request) - 1:
                rows[at] = self._take(request.slot, len(waiting.tokens), wants_logits=True)
        while rows:
            results = self._run(list(rows.values()))
            for (at, row), result in zip(list(rows.items()), results, strict=True):
                if self._overflowed(result):
                    report_overflow()
                    del rows[at]
                    continue
                token = self._token(requests[at], len(drafts[at]), result)
                drafts[at].append(token)
                assert result.hidden is not None
                rows[at] = self._row(
                    row.slot, row.stop, [token], result.hidden[None], is_draft=True
                )
            rows = {at: row for at, row in rows.items() if len(drafts[at]) < limits[at]}
        return drafts

    def _add(self, run: Run, states: np.ndarray, rows: Mapping[int, RequestRow]) -> None:
        done = 0
        columns = (run.batch_index[:, 0], run.position_ids[:, 0], run.lengths)
        for slot, first, length in zip(*(column.tolist() for column in columns), strict=True):
            done += length
            if not length:
                continue
            row = rows[slot]
            # A position counts once the token after it is known, so no rejected draft does.
            start = max(first, row.start + row.replayed)
            tokens = row.request.tokens(start + 1, first + length + 1)
            waiting = self._backlogs.setdefault(slot, _Backlog(start))
            if waiting.stop != start:
                # Another request has the slot, and may have a cached prefix in it.
                del waiting.tokens[max(0, start - waiting.start) :]
                self._catch_up(slot, leave=0)
                waiting = self._backlogs[slot] = _Backlog(start)
            offset = done - length + start - first
            waiting.tokens += tokens
            waiting.states.extend(states[offset : offset + len(tokens)].copy())

    def _catch_up(self, slot: int, leave: int) -> None:
        """Compute a slot's backlog, but for its last `leave` positions."""
        if (waiting := self._backlogs.get(slot)) and (count := len(waiting.tokens) - leave) > 0:
            self._run([self._take(slot, count, wants_logits=False)])

    def _take(self, slot: int, count: int, wants_logits: bool) -> Row:
        waiting = self._backlogs[slot]
        states = np.stack(waiting.states[:count])
        row = self._row(slot, waiting.start, waiting.tokens[:count], states, is_draft=False)
        row.wants_logits = wants_logits
        if count <= self._longest_step:
            # So that it joins the decode batch.
            row.replayed = count - 1
        self._backlogs[slot] = _Backlog(row.stop, waiting.tokens[count:], waiting.states[count:])
        return row

    def _row(
        self, slot: int, start: int, tokens: list[int], states: np.ndarray, is_draft: bool
    ) -> Row:
        given = np.zeros((len(tokens), self._inputs[names.GIVEN_STATES]), np.float32)
        given[:, : states.shape[1]] = states
        inputs: dict[str, np.ndarray] = {names.GIVEN_STATES: given}
        if is_draft and names.IS_DRAFT in self._inputs:
            inputs[names.IS_DRAFT] = np.ones((1, 1), np.int64)
        sampled = self._is_sampled
        return Row(slot, start, tokens, True, sampled=sampled, per_token=inputs)

    def _run(self, rows: list[Row]) -> list[Result]:
        """The results after the last token of each row that wants logits."""
        work, owners = pack_rows(rows, self._device.spec, self._shapes)
        self._device.submit(work)
        results: list[Result] = []
        for run, result in zip(work, self._device.collect(len(work)), strict=True):
            assert isinstance(run, Run) and result.hidden is not None
            last = result.hidden[run.lengths[run.lengths > 0].cumsum() - 1]
            results += map(Result, result.logits, result.tokens, last)
        return [results[at] for at in np.argsort(owners)]

    def _overflowed(self, result: Result) -> bool:
        if self._is_sampled:
            return sampler_overflowed(int(result.tokens), result.logits)
        return has_overflowed(result.logits)

    def _token(self, request: Request, index: int, result: Result) -> int:
        ids = self._target_ids
        if self._is_sampled:
            return int(result.tokens if ids is None else ids[result.tokens])
        logits = result.logits
        if ids is not None:
            logits = np.full(self._device.spec.input_vocab, MASKED, np.float32)
            logits[ids] = result.logits
        return self._choose(request, index, logits)


def start(parts: Parts) -> Proposer:
    """Make an engine's proposer."""
    assert parts.draft is not None
    config = parts.vllm_config
    target_ids = find_head_checkpoint(config, config.qaic_plan.device.computes).target_ids()
    return HeadProposer(TargetWithHead(parts.target, parts.draft.device), *parts.draft, target_ids)
