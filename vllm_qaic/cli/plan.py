"""vllm-qaic plan: whether a model fits a card, and how fast it would be, from its config.json."""

import argparse
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_qaic.cli.engine_flags import add_model, engine_arguments
from vllm_qaic.cli.output import Report, Subparsers, add_command
from vllm_qaic.cli.residents import is_file_of_models, plan_file
from vllm_qaic.cli.traffic import add_arrivals, add_traffic, within
from vllm_qaic.config.tables import CARDS
from vllm_qaic.errors import ConfigError

if TYPE_CHECKING:
    from vllm_qaic.tools.sizing.estimator import Estimator

_SUFFIXES = {
    "plot": (".png", ".svg", ".pdf"),
    "report": (".html", ".htm"),
    "helm_values": (".yaml", ".yml"),
}
_FOR_A_FILE = ("model", "card", "cards_per_host", "engine_flags", "json", "run")


def add_parser(commands: Subparsers) -> None:
    """Add `plan` and its flags."""
    parser = add_command(commands, "plan", run, "tell whether a model fits a card, and its speed")
    add_model(parser, or_file=True)
    parser.add_argument(
        "--card",
        choices=CARDS,
        default="pro",
        help="the product to plan for (default: pro)",
    )
    traffic = add_traffic(parser, "any of these adds an estimate of the speed")
    add_arrivals(traffic)
    traffic.add_argument("--usd-per-card-hour", type=within(float, 1e6), help="adds the price")
    add = parser.add_argument_group("targets", "any of these starts a search").add_argument
    add("--max-ttft-ms", type=within(float, 1e9), help="time to first token, or to the result")
    add("--max-tpot-ms", type=within(float, 1e9), help="time per output token")
    add("--requests-per-s", type=within(float, 1e9), help="the mean rate of random arrivals")
    add("--plot", type=Path, metavar="FILE", help="draw the settings tried")
    add("--report", type=Path, metavar="FILE.html", help="write the answer as one page")
    add("--helm-values", type=Path, metavar="FILE", help="write it as values for the Helm chart")
    add = parser.add_argument_group("search").add_argument
    add("--percentile", type=_percentile, help="at which the latencies count (default: 90)")
    add("--cards-per-host", type=within(int, 64), help="the most in one host (default: 8)")


def run(args: argparse.Namespace) -> Report:
    """Report a dry run, with an estimate for any traffic and a search for any targets."""
    if is_file_of_models(args.model):
        if flags := [key for key, value in vars(args).items() if value and key not in _FOR_A_FILE]:
            raise ConfigError(f"--{flags[0].replace('_', '-')} is for one model, and not a file.")
        return plan_file(args)
    searches = _check_flags(args)
    from vllm_qaic.cli.fit import describe_fit
    from vllm_qaic.tools.sizing.described import Described, context_for
    from vllm_qaic.tools.sizing.dry_run import dry_run

    described = Described(*(getattr(args, name) for name in Described._fields))
    traffics = []

    def request_len(*engine: Any) -> int:
        traffics.append(traffic := described.traffic(*engine))
        return context_for(traffic, *engine[:2]) if searches else 0

    asked = (*described, args.concurrency, args.acceptance_rate, args.usd_per_card_hour)
    estimates = searches or any(flag is not None for flag in asked)
    given = engine_arguments(args, tensor_parallel_size=None)
    dry = dry_run(given, args.card, request_len if estimates else 0)
    data, rows, verdict = describe_fit(dry, args.model)
    data |= {"estimate": None, "search": None}
    if not (searches or (estimates and data["fits"])):
        return Report(data, f"{rows}\n\n{verdict}".strip(), data["fits"])
    from vllm_qaic.cli.estimates import describe_estimate
    from vllm_qaic.tools.sizing.checks import check_speculation
    from vllm_qaic.tools.sizing.estimator import Estimator

    check_speculation(dry.plan, args.acceptance_rate, searches)
    estimator = Estimator(dry, traffics[0], args.acceptance_rate)
    estimate = functools.partial(describe_estimate, estimator, args, searches)
    if not searches:
        data["estimate"], text = estimate()
        return Report(data, f"{rows}\n\n{text}")
    data["search"], text = _search(estimator, args)
    if args.json and data["fits"]:
        data["estimate"], _ = estimate()
    return Report(data, text, data["search"]["meets_targets"])


def _files(args: argparse.Namespace) -> list[Path | None]:
    return [getattr(args, flag) for flag in _SUFFIXES]


def _percentile(text: str) -> float:
    if not 50 <= (percentile := float(text.removeprefix("p"))) <= 99:
        raise argparse.ArgumentTypeError("must be from 50 to 99")
    return percentile


def _check_flags(args: argparse.Namespace) -> bool:
    """Raise a ConfigError for flags that no model could use. Returns whether they ask to search."""
    for flag, suffixes in _SUFFIXES.items():
        file = getattr(args, flag)
        if file and (
            file.is_dir() or not file.parent.is_dir() or file.suffix.lower() not in suffixes
        ):
            kinds = " or ".join(suffixes)
            name = flag.replace("_", "-")
            raise ConfigError(f"--{name} must be a {kinds} file in a folder, not {file}.")
    targets = (args.max_ttft_ms, args.max_tpot_ms, args.requests_per_s, *_files(args))
    if args.percentile and not (args.max_ttft_ms or args.max_tpot_ms):
        raise ConfigError("--percentile needs a latency: give --max-ttft-ms or --max-tpot-ms.")
    if any(targets):
        return True
    if args.cards_per_host:
        raise ConfigError("--cards-per-host needs a target, such as --max-ttft-ms.")
    if args.trace and args.concurrency:
        raise ConfigError("--concurrency would have no effect: the trace says when requests come.")
    return False


def _search(estimator: "Estimator", args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from vllm_qaic.cli.estimates import describe_search
    from vllm_qaic.tools.sizing.report.answer import Answer
    from vllm_qaic.tools.sizing.search.search import search
    from vllm_qaic.tools.sizing.search.targets import Targets

    given = {name: value for name in Targets._fields if (value := getattr(args, name))}
    targets = Targets(**given)
    found = search(estimator, targets)
    answer = Answer(
        estimator, targets, found, args.model, args.engine_flags, args.usd_per_card_hour
    )
    text = describe_search(answer)
    if not found.best:
        return answer.to_json(), text + " So no file is written." * any(_files(args))
    if args.helm_values:
        from vllm_qaic.tools.sizing.report.helm import write_values

        write_values(args.helm_values, answer)
    if args.plot:
        from vllm_qaic.tools.sizing.report.charts import write_plot

        write_plot(args.plot, args.model, estimator, targets, found)
    if args.report:
        from vllm_qaic.tools.sizing.report.page import write_page

        write_page(args.report, answer)
    return answer.to_json(), text
