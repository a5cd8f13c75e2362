"""The clock of one engine and its card, which jumps by the estimated time of each step."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from vllm_qaic.cost.timing import Pipeline, RunTime
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.runtime.batching.pack import prefills_apart
from vllm_qaic.tools.sizing.engine_times import DecoderTimes, EngineTimes, PoolingTimes
from vllm_qaic.tools.sizing.traffic import Arrival


class Step(NamedTuple):
    """What the scheduler has put into one step."""

    # The requests that run for the first time, each with the tokens that it need not compute.
    admitted: list[tuple[Arrival, int]]
    # The start and the length of each piece of a prompt, but for those of `hits`.
    prefills: list[tuple[int, int]]
    # The same for the first piece after a cached prefix.
    hits: list[tuple[int, int]]
    # How many tokens each decoding request holds after the step.
    stops: list[int]


class Clock:
    """The host's time, and the runs that the card has been given for each phase."""

    # Whether another engine has computed the prompts.
    gets_prompts = False

    def __init__(self) -> None:
        self.now = 0.0
        self.prefills: list[RunTime] = []
        self.decodes: list[RunTime] = []
        self.encodings: list[RunTime] = []

    def wait_until(self, time: float) -> None:
        """Let the host's time pass."""
        self.now = max(self.now, time)

    def start(self, step: Step, tokens: int) -> float:
        """Queue a step that gives each decoding request so many tokens. Returns its end."""
        raise NotImplementedError

    def accepted_drafts(self, stops: Sequence[int]) -> int:
        """How many tokens a step gives each of these rows beyond the first."""
        return 0

    def tokens_before(self, time: float, stops: Sequence[int], most: int) -> int:
        """How many tokens these rows can surely be given before `time`, up to `most`."""
        return 0


class PoolingClock(Clock):
    """The host waits for each step."""

    def __init__(self, times: PoolingTimes) -> None:
        super().__init__()
        self._times = times

    def start(self, step: Step, tokens: int) -> float:
        """Run the step's texts."""
        self.prefills.append(self._times.texts([text.input_len for text, _ in step.admitted]))
        return self.now + sum(self.prefills[-1])


class DecoderClock(Clock):
    """Queues each step's runs and copies in the order in which the runner does."""

    def __init__(self, times: DecoderTimes) -> None:
        super().__init__()
        self.gets_prompts = times.gets_prompts
        self._times = times
        self._pipeline = Pipeline(times.main.placement.stages)
        plan = times.plan
        self._joins_phases = not prefills_apart(plan.main.decoder)
        self._copies_prefixes = plan.settings.cache.prefix_caching and not plan.spec.find(Pages)
        self._empty_slots = plan.settings.slots
        self._in_slots: Counter[tuple[int, ...]] = Counter()

    def start(self, step: Step, tokens: int) -> float:
        """Queue a step that gives each decoding request so many tokens. Returns its end."""
        times = self._times
        admitted, prefills, hits, stops = step
        if admitted and any(times.encoding):
            # The host waits for the encoder, which has cores of its own.
            self.encodings.append(times.encoding.scaled(len(admitted)))
            self.now += sum(self.encodings[-1])
        if (pieces := prefills or hits) and stops and self._joins_phases:
            decodes = times.mixed(stops, *pieces.pop(0))
        else:
            decodes = self._decode(stops, tokens) if stops else []
        chunks: list[RunTime] = []
        after_hits: list[RunTime] = []
        for request, cached in admitted:
            (after_hits if cached else chunks).extend(self._copies(request, cached))
        chunks += (run for piece in prefills for run in times.prefill(*piece))
        after_hits += (run for piece in hits for run in times.prefill(*piece))
        # A decode run and a hit wait for the step before. A prompt's chunks can go ahead of them.
        sampled = max(self.now, self._pipeline.done_at)
        early = [(self.now, run) for run in chunks]
        late = [(sampled, run) for run in decodes + after_hits]
        goes_ahead = sampled > self.now and not self._joins_phases
        for at, run in early + late if goes_ahead else late + early:
            self._pipeline.enqueue(at, sum(run))
        self.prefills += chunks + after_hits
        self.decodes += decodes
        return self._pipeline.done_at

    def accepted_drafts(self, stops: Sequence[int]) -> int:
        """How many tokens a step gives each of these rows beyond the first."""
        times = self._times
        if not times.plan.settings.speculation:
            return 0
        return round(times.token(len(stops), times.context_for(max(stops)), sum(stops))[1]) - 1

    def tokens_before(self, time: float, stops: Sequence[int], most: int) -> int:
        """How many tokens these rows can surely be given before `time`, up to `most`."""
        if (seconds := time - max(self.now, self._pipeline.done_at)) <= 0:
            return 0
        context = self._times.context_for(max(stops) + most)
        slowest, _ = self._times.token(len(stops), context, sum(stops) + most * len(stops))
        return int(min(most, seconds / sum(map(sum, slowest))))

    def _copies(self, request: Arrival, cached: int) -> list[RunTime]:
        """The state that goes to or from the host as a request takes its slot."""
        times = self._times
        sizes = [0] if times.plan.main.model.takes_speech else []
        if times.plan.settings.transfer:
            sizes.append(request.input_len)
        if self._copies_prefixes:
            # A slot is likely to hold a prefix still if the very same one has come twice.
            if cached and self._in_slots[request.prefix] < 2:
                sizes.append(cached)
            self._in_slots[request.prefix] += 1
            # All that a request computes is saved when a later one takes its slot.
            self._empty_slots -= 1
            if self._empty_slots < 0 or cached:
                sizes.append(request.input_len + request.output_len - cached)
        return [times.copy(tokens) for tokens in sizes]

    def _decode(self, stops: Sequence[int], tokens: int) -> list[RunTime]:
        """The runs for so many tokens of each row, added up for each compute context."""
        rows = len(stops)
        longest = max(stops)
        runs: list[RunTime] = []
        done = 0
        while done < tokens:
            context = self._times.context_for(longest + done)
            count = min(tokens - done, context - longest - done + 1)
            held = sum(stops) + rows * (done + (count - 1) / 2)
            once, _ = self._times.token(rows, context, held)
            if tokens == 1:
                return once
            runs += (run.scaled(count) for run in once)
            done += count
        # Each of them waits for the one before.
        return [RunTime.total(runs)]


def clock_for(times: EngineTimes) -> Clock:
    """A new clock for an engine."""
    return PoolingClock(times) if isinstance(times, PoolingTimes) else DecoderClock(times)
