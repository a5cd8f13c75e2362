"""The estimated time of each kind of work that an engine gives its card."""

import bisect
import functools
import math
from collections.abc import Mapping, Sequence

from vllm_qaic.cost.timing import RunTime
from vllm_qaic.features.pooling.batches import Text, batches_of
from vllm_qaic.features.pooling.chunks import chunk_runs
from vllm_qaic.graph.spec import ChunkedSpec, EncoderSpec
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import DRAFT, ENCODER, MAIN
from vllm_qaic.tools.sizing.timed_program import TimedProgram
from vllm_qaic.tools.sizing.traffic import Traffic


def encoding_time(encoder: TimedProgram | None, traffic: Traffic) -> RunTime:
    """The encoder's runs for one request: its clip of speech, or its images."""
    if encoder is None or (info := encoder.plan.model.encoder) is None:
        return RunTime()
    shapes = sorted(encoder.spec.shapes)
    if info.is_speech or not traffic.images:
        return encoder.time(shapes[0]) if info.is_speech else RunTime()
    pieces = math.ceil(traffic.image_tokens / info.tokens_per_piece) if info.piece else 1
    shape = next(s for s in shapes if info.piece or s.seq_len >= traffic.image_tokens)
    return encoder.time(shape).scaled(traffic.images * pieces)


class PoolingTimes:
    """For an engine that gives each request's result in one step."""

    gets_prompts = False

    def __init__(self, plan: Plan, programs: Mapping[str, TimedProgram], traffic: Traffic) -> None:
        self.plan = plan
        self.main = programs[MAIN]
        self._encoding = encoding_time(self.main, traffic)
        self._in_chunks = functools.cache(self._chunks)

    def texts(self, lengths: Sequence[int]) -> RunTime:
        """One step, whose texts have so many tokens."""
        spec = self.plan.spec
        if self.plan.settings.task == "encode":
            return self._encoding.scaled(len(lengths))
        if isinstance(spec, EncoderSpec):
            return RunTime.total(self.main.time(shape) for _, shape in batches_of(lengths, spec))
        return RunTime.total(map(self._in_chunks, lengths))

    def _chunks(self, length: int) -> RunTime:
        spec = self.plan.spec
        assert isinstance(spec, ChunkedSpec)
        return RunTime.total(
            self.main.time(run.shape, run.filled(spec.context_len(run.shape)))
            for run in chunk_runs(Text([0] * length), spec)
        )


class DecoderTimes:
    """For an engine that generates. `acceptance_rate` is each draft's chance in its turn."""

    def __init__(
        self,
        plan: Plan,
        programs: Mapping[str, TimedProgram],
        traffic: Traffic,
        acceptance_rate: float | None,
    ) -> None:
        self.plan = plan
        self.main = programs[MAIN]
        self.encoding = encoding_time(programs.get(ENCODER), traffic)
        transfer = plan.settings.transfer
        self.gets_prompts = bool(transfer and not transfer.produces)
        self.only_prefills = bool(transfer and not transfer.consumes)
        # None for a lookup, which is taken always to find something.
        self._drafter = programs.get(DRAFT)
        self._rate = acceptance_rate if plan.settings.speculation else None
        spec = plan.main.decoder
        self._contexts = sorted(set(map(spec.context_len, spec.shapes)))
        self._lengths = sorted({max(shape.seq_len, shape.chunk_rows) for shape in spec.shapes})

    def context_for(self, stop: int) -> int:
        """The shortest compute context that holds so many tokens."""
        return self._contexts[bisect.bisect_left(self._contexts, stop)]

    def copy(self, tokens: int) -> RunTime:
        """Moving the state of a sequence of so many tokens between the card and the host."""
        size = self.plan.main.memory.kv(tokens, 1)
        return RunTime(host=size / self.main.constants.host_bytes_per_s)

    def prefill(self, start: int, count: int) -> list[RunTime]:
        """The runs for a piece of one prompt."""
        piece = self._padded(start, count)
        programs = filter(None, (self.main, self._drafter))
        return [run for own in programs for run in own.times(1, *piece, start + count)]

    def mixed(self, stops: Sequence[int], start: int, count: int) -> list[RunTime]:
        """The runs for a piece of a prompt, together with a token for each decoding row."""
        last = self.context_for(max(stops)) - 1
        held = sum(stops) + start + count
        return self.main.times(len(stops), last, 1, held, self._padded(start, count))

    def token(self, rows: int, context: int, held: float) -> tuple[list[RunTime], float]:
        """What one more token for each row takes, and how many tokens a step gives it.

        That is with the number of drafts that is fastest.
        """
        best = self.main.times(rows, context - 1, 1, held), 1.0
        if self._rate is None:
            return best
        drafts = self.plan.settings.drafts
        longest = drafts + 1
        verified = self.main.times(rows, context - longest, longest, held, drafts=drafts)
        drafter = self._drafter
        block = drafter and drafter.block
        drafting = [drafter.block_time(rows, held)] if drafter and block else []
        for count in range(1, 1 + block.drafts if block else longest):
            if drafter and not block:
                # A head's first run also takes in the accepted tokens.
                tokens = longest if drafter.is_head and count == 1 else 1
                drafting += drafter.times(rows, context - tokens, tokens, held, drafts=tokens - 1)
            made = sum(self._rate**depth for depth in range(count + 1))
            each = [run.scaled(1 / made) for run in verified + drafting]
            best = min(best, (each, made), key=lambda choice: sum(map(sum, choice[0])))
        return best

    def _padded(self, start: int, count: int) -> tuple[int, int]:
        """The longest and latest piece that takes the same shape. So few have to be packed."""
        context = self.context_for(start + count)
        length = min(context, next((own for own in self._lengths if own >= count), count))
        return (context - length, length) if count <= self._lengths[-1] else (start, count)


EngineTimes = DecoderTimes | PoolingTimes
