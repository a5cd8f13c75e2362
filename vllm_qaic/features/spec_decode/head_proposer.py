"""Draft token by token, with a head that reads the target's hidden states: EAGLE or MTP."""

from collections.abc import Sequence

import numpy as np

from vllm_qaic.backends.protocol import Result, Run
from vllm_qaic.features.spec_decode.head_follower import Backlog, HeadFollower
from vllm_qaic.features.spec_decode.proposer import Parts, Proposer, report_overflow
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.runtime.sampling.kernel import MASKED
from vllm_qaic.runtime.sampling.overflow import has_overflowed, sampler_overflowed


class HeadProposer(HeadFollower):
    """Runs the head once for each draft."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        assert parts.draft is not None
        self._choose = parts.draft.choose
        self._is_sampled = self._device.spec.find(DeviceSampler) is not None
        self._inputs = {given.name: given.width for given in self._device.spec.inputs}

    def propose(self, requests: Sequence[Request], limits: Sequence[int]) -> list[list[int]]:
        """Run each request's backlog, which gives its first draft, and then draft from that."""
        drafts: list[list[int]] = [[] for _ in requests]
        rows = {}
        for at, slot in self._ready(requests, limits).items():
            waiting = self._backlogs[slot]
            rows[at] = self.context_row(slot, waiting.take(len(waiting.tokens)))
            rows[at].wants_logits = True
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

    def context_row(self, slot: int, taken: Backlog) -> Row:
        """Each position has the target's states there, and the next token."""
        row = self._row(
            slot, taken.start, list(taken.tokens), np.stack(taken.states), is_draft=False
        )
        row.wants_logits = False
        if len(taken.tokens) <= self._longest_step:
            # So that it joins the decode batch.
            row.replayed = len(taken.tokens) - 1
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
    return HeadProposer(parts)
