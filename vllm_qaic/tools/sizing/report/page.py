"""Write a search's answer as one HTML page, which needs no network and has no script."""

import io
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
from markupsafe import Markup
from matplotlib.figure import Figure
from tqdm import tqdm

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.sizing.estimate import Estimate
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.report import words
from vllm_qaic.tools.sizing.report.answer import Answer
from vllm_qaic.tools.sizing.report.charts import STYLE, Charts
from vllm_qaic.tools.sizing.search.deployment import Candidate
from vllm_qaic.version import __version__

_TEMPLATE = Path(__file__).with_name("page.html")
# The loads that are replayed, as multiples of the planned one.
_LOADS = (0.25, 0.5, 0.75, 1, 1.25, 1.5)


@mpl.rc_context(STYLE)
def write_page(file: Path, answer: Answer) -> None:
    """The search must have found at least one setting."""
    estimator = answer.estimator
    best = answer.found.best[0]
    charts = Charts(estimator, answer.targets, answer.found)
    rate = estimator.traffic.requests_per_s
    planned = rate or best.deployment.tiers[0].choice.batch
    unit = "Requests a second" if rate else "Clients of a replica"
    figures = {
        "cards": charts.cards(),
        "load": charts.load(_under_loads(estimator, best, planned), planned, unit),
        "parts": charts.parts(),
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    context: dict[str, Any] = {name: _svg(figure) for name, figure in figures.items()}
    context |= dict(answer=answer, words=words, version=__version__, **answer.to_json())
    page = environment.from_string(_TEMPLATE.read_text("utf-8")).render(context)
    try:
        file.write_text(page, "utf-8", "replace")
    except OSError as error:
        raise ConfigError(f"--report cannot write {file}: {error.strerror}.") from None


def _under_loads(estimator: Estimator, best: Candidate, planned: float) -> dict[float, Estimate]:
    has_rate = estimator.traffic.requests_per_s
    loads = [planned * share if has_rate else max(1, round(planned * share)) for share in _LOADS]
    return {
        load: best.deployment.replay(estimator, load / planned)
        if load != planned
        else best.estimate
        for load in tqdm(dict.fromkeys(loads), desc="Replaying other loads", leave=False)
    }


def _svg(figure: Figure) -> Markup:
    """matplotlib escapes the text in it."""
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return Markup("<svg" + text.getvalue().partition("<svg")[2])
