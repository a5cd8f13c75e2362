"""A small model, in a program of its own, whose greedy tokens are the drafts."""

from collections.abc import Sequence

import numpy as np

from vllm_qaic.backends.protocol import Device
from vllm_qaic.batching.pack import pack_rows
from vllm_qaic.batching.row import Row
from vllm_qaic.spec_decode.proposer import ProposerRequest


class DraftModelProposer:
    """A request has the same slot here as in the target."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # For each slot: its tokens, whose they are, and how many are known to be no mere guess.
        self._held: dict[int, tuple[list[int], str, int]] = {}

    def propose(
        self, requests: Sequence[ProposerRequest], limits: Sequence[int]
    ) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in requests]
        rows = {at: self._catch_up(request) for at, request in enumerate(requests) if limits[at]}
        # After a wholly accepted guess a row is two tokens behind, and a prefill chunk costs more.
        behind = {at: row for at, row in rows.items() if len(row.tokens) == 2}
        self._run([Row(row.slot, row.start, row.tokens[:1], False) for row in behind.values()])
        rows |= {
            at: Row(row.slot, row.start + 1, row.tokens[1:], True) for at, row in behind.items()
        }
        while rows:
            tokens = self._run(list(rows.values()))
            for (at, row), token in zip(list(rows.items()), tokens, strict=True):
                drafts[at].append(token)
                rows[at] = Row(row.slot, row.start + len(row.tokens), [token], True)
            rows = {at: row for at, row in rows.items() if len(drafts[at]) < limits[at]}
        return drafts

    def forget(self, request_id: str) -> None:
        """A slot keeps its tokens, since the next request there may start with them."""

    def _catch_up(self, request: ProposerRequest) -> Row:
        assert request.slot is not None
        held, owner, same = self._held.get(request.slot, ([], "", 0))
        same = min(same, len(request) - 1) if owner == request.id else 0
        for old, new in zip(held[same:], request.tokens(same, len(request) - 1), strict=False):
            if old != new:
                break
            same += 1
        self._held[request.slot] = held, request.id, len(request)
        return Row(request.slot, same, request.tokens(same, len(request)), True)

    def _run(self, rows: list[Row]) -> list[int]:
        for row in rows:
            self._held[row.slot][0][row.start :] = row.tokens
        work, owners = pack_rows(rows, self._device.spec)
        best = [token for logits in self._device.run(work) for token in logits.argmax(axis=1)]
        return [int(best[at]) for at in np.argsort(owners)]
