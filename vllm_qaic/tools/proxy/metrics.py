"""Join several servers' metrics into one page."""

from collections.abc import Mapping

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

_LABEL = "model_name"


class _Joined(Collector):
    """Each family once, with the samples of all the servers."""

    def __init__(self, pages: Mapping[str, bytes | None]) -> None:
        self._pages = pages

    def collect(self) -> list[Metric]:
        """The families."""
        up = GaugeMetricFamily("qaic:model_up", "1 if the model's server answers.", labels=[_LABEL])
        families: dict[str, Metric] = {up.name: up}
        for alias, page in self._pages.items():
            up.add_metric([alias], bool(page))
            for family in text_string_to_metric_families((page or b"").decode()):
                joined = Metric(family.name, family.documentation, family.type)
                families.setdefault(family.name, joined).samples += (
                    sample._replace(labels={_LABEL: alias} | sample.labels)
                    for sample in family.samples
                )
        return [*families.values()]


def joined_metrics(pages: Mapping[str, bytes | None]) -> bytes:
    """`pages` has each alias's own, or None if its server is down. Every sample gets its alias."""
    return generate_latest(_Joined(pages))
