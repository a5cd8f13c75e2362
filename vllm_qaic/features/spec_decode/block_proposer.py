"""Draft a whole block in one run, on the target's hidden states: DFlash or DSpark."""

import time
from collections.abc import Sequence

import numpy as np

from vllm_qaic.backends.protocol import Result
from vllm_qaic.features.spec_decode.costs import BlockCosts
from vllm_qaic.features.spec_decode.head_follower import Backlog, HeadFollower
from vllm_qaic.features.spec_decode.proposer import Parts, Proposer, report_overflow
from vllm_qaic.graph import names
from vllm_qaic.runtime.batching.pack import padded_run
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.runtime.sampling.overflow import sampler_overflowed

# So many rows are timed at start, on a device that computes no padding.
_MEASURED_ROWS = 4


class BlockProposer(HeadFollower):
    """A row has the positions that the last step has settled, and then the block."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        plan = parts.vllm_config.qaic_plan
        self._block = plan.draft.model.head.block
        self._row_length = self._longest_step + self._block.width
        # Cheapest first. A program that only prefills has none.
        self._steps = [
            s
            for s in self._shapes
            if s.sampled and s.seq_len == self._row_length and s.num_logits == self._block.width
        ]
        if self._steps and plan.main.config.speculation.adaptive_speculation:
            self.costs = self._estimated_costs() if plan.device.pads else self._measured_costs()

    def propose(self, requests: Sequence[Request], limits: Sequence[int]) -> list[list[int]]:
        """A block's width changes all its drafts, so it is whole however few are wanted."""
        block = self._block
        rows = {}
        for at, slot in self._ready(requests, limits).items():
            waiting = self._backlogs[slot]
            if waiting.stop + block.width <= self._device.spec.ctx_len:
                if len(waiting.tokens) > self._longest_step:
                    self._catch_up(slot, leave=1)
                rows[at] = self._with_block(
                    self.context_row(slot, waiting.take(len(waiting.tokens)))
                )
        drafts: list[list[int]] = [[] for _ in requests]
        if not rows:
            return drafts
        result = self._run_blocks(list(rows.values()))
        for end, at in enumerate(rows, 1):
            own = slice(end * block.width - block.drafts, end * block.width)
            tokens = result.tokens[own]
            if any(map(sampler_overflowed, tokens.tolist(), result.logits[own])):
                report_overflow()
                continue
            ids = tokens if self._target_ids is None else self._target_ids[tokens]
            drafts[at] = ids[: limits[at]].tolist()
        return drafts

    def context_row(self, slot: int, taken: Backlog) -> Row:
        """Its tokens count for nothing: the keys and values come from the states."""
        is_context = np.ones((len(taken.tokens), 1), np.int64)
        inputs = {names.GIVEN_STATES: np.stack(taken.states), names.IS_CONTEXT: is_context}
        return Row(slot, taken.start, list(taken.tokens), False, sampled=True, per_token=inputs)

    def _with_block(self, row: Row) -> Row:
        """Append the block. Its anchor is the token that follows the row's last position."""
        width = self._block.width
        if self._device.spec.input(names.LOOKAHEAD):
            ahead = [*[0] * len(row.tokens), *reversed(range(width))]
            row.per_token[names.LOOKAHEAD] = np.array(ahead)[:, None]
        row.tokens += [row.tokens[-1], *[self._block.mask_token_id] * (width - 1)]
        row.wants_logits = True
        return row

    def _run_blocks(self, rows: list[Row]) -> Result:
        """The result has an entry for each token of each block."""
        shape = next(shape for shape in self._steps if shape.batch_size >= len(rows))
        self._device.submit([padded_run(rows, self._device.spec, shape)])
        return self._device.collect(1)[0]

    def _estimated_costs(self) -> BlockCosts:
        seconds = self._shapes
        slots = range(1, self._device.spec.slots + 1)
        by_rows = [min(seconds[s] for s in self._steps if s.batch_size >= rows) for rows in slots]
        chunk = max((s for s in seconds if s not in self._steps), key=lambda s: s.seq_len)
        return BlockCosts(by_rows, seconds[chunk] / chunk.seq_len)

    def _measured_costs(self) -> BlockCosts:
        spec = self._device.spec
        length = min(self._row_length, spec.ctx_len)

        def seconds(count: int) -> float:
            started = time.perf_counter()
            self._run_blocks([Row(slot, 0, [0] * length, True) for slot in range(count)])
            return time.perf_counter() - started

        most = min(_MEASURED_ROWS, spec.slots)
        one, many = (min(seconds(count) for _ in range(3)) for count in (1, most))
        each = max(0, many - one) / (most - 1) if most > 1 else one
        return BlockCosts([one + each * more for more in range(spec.slots)], each / length)


def start(parts: Parts) -> Proposer:
    """Make an engine's proposer."""
    return BlockProposer(parts)
