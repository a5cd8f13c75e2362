"""Draw a search's charts. Every figure in them is an estimate."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.sizing.estimate import Estimate
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.report import words
from vllm_qaic.tools.sizing.search.deployment import Candidate
from vllm_qaic.tools.sizing.search.search import Found
from vllm_qaic.tools.sizing.search.targets import Targets

# A model's name may hold a dollar sign.
STYLE: dict[Any, Any] = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False}
STYLE |= {"axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25}
_PARTS = ("Weights", "KV cache", "Arithmetic", "Links between chips", "Host")
_PLAIN = FuncFormatter(lambda value, _: f"{value:,g}")


class Charts:
    """For a search that has found at least one setting. Use it within `mpl.rc_context(STYLE)`."""

    def __init__(self, estimator: Estimator, targets: Targets, found: Found) -> None:
        self._targets = targets
        self._found = found
        self._names = words.latency_names(estimator)
        self._best = found.best[0]
        # 0 stands for the time to the first token, and 1 for the time per token.
        self._latencies = range(2 if len(self._best.estimate.tpots) else 1)

    def cards(self) -> Figure:
        """Cards against each latency."""
        figure, panels = self._panels()
        for at, axes in enumerate(panels):
            self._scatter(axes, at, lambda own: own.deployment.cards)
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        panels[0].set_ylabel("Cards")
        return _with_legend(figure)

    def throughput(self, title: str) -> Figure:
        """A card's throughput against the last of the latencies."""
        figure = Figure(figsize=(9, 5.5), layout="constrained")
        axes = figure.subplots()
        at = self._latencies[-1]

        def rate(own: Candidate) -> float:
            each = own.estimate.output_tokens_per_s if at else own.estimate.requests_per_s
            return each * own.deployment.groups / own.deployment.cards

        self._scatter(axes, at, rate)
        unit = "output tokens" if at else "requests"
        axes.set(title=title, ylabel=f"Estimated {unit}/s a card")
        return _with_legend(figure)

    def load(self, estimates: Mapping[float, Estimate], planned: float, unit: str) -> Figure:
        """Each latency at each of some loads."""
        figure, panels = self._panels()
        for at, axes in enumerate(panels):
            for percentile in sorted({50, self._targets.percentile, 99}):
                values = [own.latencies_ms(percentile)[at] for own in estimates.values()]
                axes.plot([*estimates], values, marker=".", label=f"p{percentile:g}")
            axes.axvline(planned, color="gray", linestyle=":", label="planned load")
            self._target(axes.axhline, at)
            axes.set(xlabel=unit, ylabel=f"Estimated {self._names[at].lower()} (ms)", yscale="log")
            _plain_ticks(axes.yaxis)
        return _with_legend(figure)

    def parts(self) -> Figure:
        """The card's time for one request, by phase and by what it is spent on."""
        estimate = self._best.estimate
        phases = {"Answer": estimate.decode, "Prompt": estimate.prefill}
        phases = {name: time for name, time in phases.items() if any(time)}
        figure = Figure(figsize=(10, 2.4), layout="constrained")
        axes = figure.subplots()
        for at, part in enumerate(_PARTS):
            before = [1000 * sum(time[:at]) for time in phases.values()]
            widths = [1000 * time[at] for time in phases.values()]
            axes.barh([*phases], widths, left=before, label=part)
        axes.set_xlabel("Estimated time of a replica for one request (ms)")
        axes.grid(axis="y", visible=False)
        return _with_legend(figure)

    def _panels(self) -> tuple[Figure, list[Axes]]:
        figure = Figure(figsize=(10, 4), layout="constrained")
        return figure, [*figure.subplots(1, len(self._latencies), squeeze=False)[0]]

    def _scatter(self, axes: Axes, at: int, height: Callable[[Candidate], float]) -> None:
        best = self._best
        percentile = self._targets.percentile
        replayed = self._found.replayed
        verdict = "recommended" if self._found.meets_targets else "nearest"
        winner = f"{verdict}: {words.counted(best.deployment.cards, 'card')}"
        for label, group, colour, marker, size in (
            ("misses a target", [own for own in replayed if own.excess > 1], "gray", "x", 40),
            ("meets the targets", [own for own in replayed if own.excess <= 1], "C0", "o", 40),
            (winner, [best], "C1", "*", 260),
        ):
            latencies = [own.estimate.latencies_ms(percentile)[at] for own in group]
            axes.scatter(latencies, [*map(height, group)], size, colour, marker=marker, label=label)
        self._target(axes.axvline, at)
        axes.set(xlabel=f"Estimated p{percentile:g} {self._names[at].lower()} (ms)", xscale="log")
        axes.set_ylim(0, 1.1 * max(map(height, replayed)))
        _plain_ticks(axes.xaxis)

    def _target(self, draw_line: Callable[..., object], at: int) -> None:
        if most := self._targets[at]:
            draw_line(most, color="C3", linestyle="--", label="target")


def _plain_ticks(axis: mpl.axis.Axis) -> None:
    least, most = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if most > 6 * least else MaxNLocator(6))
    axis.set_major_formatter(_PLAIN)
    axis.set_minor_formatter(NullFormatter())


def _with_legend(figure: Figure) -> Figure:
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    handles = {label: handle for own in pairs for handle, label in own}
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, frameon=False)
    return figure


@mpl.rc_context(STYLE)
def write_plot(
    file: Path, model: str, estimator: Estimator, targets: Targets, found: Found
) -> None:
    """The file's suffix chooses its format."""
    title = f"{model} on {estimator.run.product.title}\n{words.layout(found.best[0].deployment)}"
    try:
        Charts(estimator, targets, found).throughput(title).savefig(file)
    except OSError as error:
        raise ConfigError(f"--plot cannot write {file}: {error.strerror}.") from None
