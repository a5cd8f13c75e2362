"""Draft with a small model, which is a program of its own."""

from collections.abc import Mapping, Sequence

import numpy as np

from vllm_qaic.backends.protocol import Device
from vllm_qaic.features.spec_decode.proposer import DraftChooser, Parts, Proposer, report_overflow
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.shape import Shape
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.runtime.sampling.kernel import Floats
from vllm_qaic.runtime.sampling.overflow import has_overflowed


def greedy_draft(request: Request, index: int, logits: Floats) -> int:
    """The draft model's likeliest token."""
    return int(logits.argmax())


class DraftModelProposer(Proposer):
    """Runs the draft model token by token. A request has the same slot here as in the target."""

    def __init__(
        self, device: Device, cheapest_first: Mapping[Shape, float], choose: DraftChooser
    ) -> None:
        self._device = device
        self._shapes = cheapest_first
        self._choose = choose
        # For each slot: its tokens, whose they are, and how many of them are not drafts.
        self._held: dict[int, tuple[list[int], str, int]] = {}
        # For each slot, the furthest that it has been written since it began at position 0.
        self._furthest: dict[int, int] = {}

    def propose(self, requests: Sequence[Request], limits: Sequence[int]) -> list[list[int]]:
        """Bring each request's slot up to date, and then draft as many tokens as its limit."""
        drafts: list[list[int]] = [[] for _ in requests]
        rows = {at: self._catch_up(request) for at, request in enumerate(requests) if limits[at]}
        # After a wholly accepted draft, a row is two tokens behind, and a prefill chunk costs more.
        behind = {at: row for at, row in rows.items() if len(row.tokens) == 2}
        ahead = self._submit([Row(r.slot, r.start, r.tokens[:1], False) for r in behind.values()])[
            0
        ]
        rows |= {
            at: Row(row.slot, row.start + 1, row.tokens[1:], True) for at, row in behind.items()
        }
        while rows:
            runs, owners = self._submit(list(rows.values()))
            # Collected together, the simulator joins these runs into one pass.
            every = [row for result in self._device.collect(ahead + runs) for row in result.logits]
            results = [every[at] for at in np.argsort(owners)]
            ahead = 0
            for (at, row), logits in zip(list(rows.items()), results, strict=True):
                if has_overflowed(logits):
                    report_overflow()
                    del rows[at]
                    continue
                token = self._choose(requests[at], len(drafts[at]), logits)
                drafts[at].append(token)
                rows[at] = Row(row.slot, row.start + len(row.tokens), [token], True)
            rows = {at: row for at, row in rows.items() if len(drafts[at]) < limits[at]}
        return drafts

    def backlog(self, request: Request) -> int:
        """How many of the request's tokens its slot lacks, beyond those of a usual step."""
        held, owner, _ = self._held.get(request.slot or 0, ([], "", 0))
        return max(0, len(request) - 2 - (len(held) if owner == request.id else 0))

    def _catch_up(self, request: Request) -> Row:
        """The row of the request's tokens that its slot lacks, or at least of its last token."""
        assert request.slot is not None
        held, owner, same = self._held.get(request.slot, ([], "", 0))
        same = min(same, len(request) - 1) if owner == request.id else 0
        for old, new in zip(held[same:], request.tokens(same, len(request) - 1), strict=False):
            if old != new:
                break
            same += 1
        rings = self._device.spec.find(Rings)
        # The slot's rings may have overwritten the window before that token.
        furthest = self._furthest.get(request.slot, 0)
        if rings and furthest > rings.length and furthest - same > rings.longest_row:
            same = 0
        self._held[request.slot] = held, request.id, len(request)
        return Row(request.slot, same, request.tokens(same, len(request)), True)

    def _submit(self, rows: list[Row]) -> tuple[int, list[int]]:
        """Queue rows. Gives the number of runs, and whose each row of logits will be."""
        for row in rows:
            self._held[row.slot][0][row.start :] = row.tokens
            self._furthest[row.slot] = max(row.stop, self._furthest[row.slot] if row.start else 0)
        work, owners = pack_rows(rows, self._device.spec, self._shapes)
        self._device.submit(work)
        return len(work), owners


def start(parts: Parts) -> Proposer:
    """Make an engine's proposer."""
    assert parts.draft is not None
    return DraftModelProposer(*parts.draft)
