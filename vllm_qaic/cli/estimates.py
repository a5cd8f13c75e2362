"""Print the part of `plan` that estimates speed, and searches for settings."""

import argparse
import textwrap
from typing import Any

from vllm_qaic.cli.output import table
from vllm_qaic.tools.sizing.estimate import Estimate
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.report import words
from vllm_qaic.tools.sizing.report.answer import Answer
from vllm_qaic.tools.sizing.report.words import figure

# With no search to wait for, a replay can be so many times as long.
_EFFORT = 5


def describe_estimate(
    estimator: Estimator, args: argparse.Namespace, searches: bool
) -> tuple[dict[str, Any], str]:
    """The estimate for one replica with the command line's settings, as data and as text."""
    run = estimator.run
    traffic = estimator.traffic
    clients = None if traffic.requests_per_s else args.concurrency or 1
    if clients:
        result = estimator.estimate(run.plan, clients)
        load = f"{words.counted(clients, 'client')} of one replica"
    else:
        replicas = run.arguments.data_parallel_size
        times = estimator.times(run.plan)
        result = estimator.with_arrivals(
            run.vllm_config, times, replicas, 1 if searches else _EFFORT
        )
        shared = f"one of {replicas} replicas, which share " * (replicas > 1)
        load = f"{shared}{traffic.requests_per_s:.4g} requests/s"
    data = {
        "input_len": traffic.input_len,
        "output_len": None if run.pools else traffic.output_len,
        "concurrency": clients,
        **result.to_json(args.usd_per_card_hour),
        "calibration": estimator.calibration,
    }
    heading = f"For {load}, with {words.requests(estimator)}:"
    figures = _figures(estimator, result, 1, data)
    return data, "\n\n".join([heading, figures, words.caveat(estimator)])


def describe_search(answer: Answer) -> str:
    """The best setting with its commands and its figures, and then the next few."""
    if not answer.found.best:
        return answer.headline
    best, *others = answer.found.shown
    estimator = answer.estimator
    percentile = answer.targets.percentile
    costs = best.costs(answer.usd_per_card_hour)
    parts = [
        f"{answer.headline}\n{answer.question}",
        _figures(estimator, best.estimate, best.deployment.groups, costs),
        f"{words.hosts(best.deployment)}\n{textwrap.indent(answer.command(best), '  ')}",
        answer.host_memory(best),
        "The next best:" if others else "",
    ]
    for other in others:
        ttft, tpot = other.estimate.latencies_ms(percentile)
        each = f" and {figure(tpot)} ms a token" if tpot else ""
        cards = words.counted(other.deployment.cards, "card")
        parts.append(
            f"{cards}, as {words.layout(other.deployment)}: at p{percentile:g}, {figure(ttft)} ms"
            f"{each}. {words.hosts(other.deployment)}\n"
            + textwrap.indent(answer.command(other), "  ")
        )
    parts.append(words.caveat(estimator))
    if unchecked := words.unchecked(estimator, best.deployment):
        parts[-1] += f" The published figures behind it do not cover: {'; '.join(unchecked)}."
    return "\n\n".join(filter(None, parts))


def _figures(estimator: Estimator, result: Estimate, copies: int, costs: dict[str, Any]) -> str:
    """The latencies, and then the throughput and the costs of so many copies."""
    data = result.to_json()
    latencies = [("", "mean", "median", "p90", "p99", "")]
    for name, key in zip(words.latency_names(estimator), ("ttft", "tpot"), strict=True):
        if data[f"{key}_ms"]:
            kinds = ("", "median_", "p90_", "p99_")
            times = (f"{figure(data[f'{kind}{key}_ms'])} ms" for kind in kinds)
            latencies.append((name, *times, f"bound by {data[f'{key}_bound']}"))  # type: ignore[arg-type]
    tokens = copies * result.output_tokens_per_s
    unit = "token" if tokens else "request"
    served = f"{figure(copies * result.requests_per_s)} requests/s"
    served += f" and {figure(tokens)} output tokens/s" if tokens else ""
    rows = [
        ("Throughput", f"{served}, bound by {data['throughput_bound']}"),
        ("Power", f"{figure(costs['watts'])} W, {figure(costs[f'joules_per_{unit}'])} J a {unit}"),
    ]
    if price := costs[f"usd_per_million_{unit}s"]:
        clips = f", {words.dollars(costs['usd_per_million_requests'] / 1000)} a thousand clips"
        clips *= estimator.run.model.takes_speech
        rows.append(("Price", f"{words.dollars(price)} a million {unit}s{clips}"))
    if result.load:
        overloaded = ": the queue grows for as long as the traffic lasts" * (result.load >= 1)
        rows.append(("Load", f"{result.load:.0%} of the capacity{overloaded}"))
    return f"{table(latencies)}\n\n{table(rows)}"
