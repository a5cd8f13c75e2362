"""Draw the settings of a search: throughput against the time per token."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.sizing.search import Candidate


def draw(candidates: Sequence[Candidate], title: str, file: Path) -> None:
    """One point for each setting. The file's suffix chooses its format."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for label, colour, meets in (("misses a target", "silver", False), ("meets", "tab:blue", True)):
        group = [candidate for candidate in candidates if (candidate.excess <= 1) == meets]
        latencies = [candidate.estimate.tpot_ms for candidate in group]
        rates = [candidate.output_tokens_per_s / candidate.cards for candidate in group]
        axes.scatter(latencies, rates, color=colour, label=label)
    axes.set(xscale="log", xlabel="Estimated time per token (ms)", title=title)
    axes.set(ylabel="Estimated output tokens/s a card")
    axes.legend()
    try:
        figure.savefig(file)
    except (OSError, ValueError) as error:
        raise ConfigError(f"--plot cannot write {file}: {error}") from None
