"""vllm-qaic eval: measure what an engine's number formats cost, against transformers in float32."""

import argparse
import math
import os
from pathlib import Path
from typing import Any

from vllm_qaic.cli.engine_flags import add_model, engine_arguments
from vllm_qaic.cli.output import Report, Subparsers, add_command, table
from vllm_qaic.errors import ConfigError

MOST_TOKENS = 2**20
_LAYERS_SHOWN = 5
_LABELS = {
    "mean_kl": "Mean KL",
    "worst_kl": "Worst KL",
    "top_token_agreement": "Same top token",
    "perplexity": "Perplexity",
    "float32_perplexity": "Perplexity in float32",
    "mean_cosine": "Mean cosine",
    "worst_cosine": "Worst cosine",
}


def add_parser(commands: Subparsers) -> None:
    """Add `eval` and its flags."""
    parser = add_command(commands, "eval", run, "compare an engine's results with transformers'")
    add_model(parser)
    add = parser.add_argument
    add("--text", metavar="FILE", type=Path, help="UTF-8 text; by default, the model writes some")
    add("--tokens", metavar="N", type=int, default=1024, help="the most to compare (default: 1024)")
    add("--max-kl", metavar="KL", type=float, help="exit with 1 if the mean KL is above this")
    add(
        "--write-node-precision-info",
        metavar="FILE",
        type=Path,
        help="write the list of values that must stay float32",
    )


def run(args: argparse.Namespace) -> Report:
    """Check the command's own flags, before the engine takes its time to start."""
    if not 2 <= args.tokens <= MOST_TOKENS:
        raise ConfigError(f"--tokens must be from 2 to {MOST_TOKENS}.")
    if args.max_kl is not None and not 0 <= args.max_kl < math.inf:
        raise ConfigError("--max-kl must be a number, 0 or more.")
    if args.write_node_precision_info:
        _require_writable(args.write_node_precision_info)
    text = _read(args.text) if args.text else None
    return _evaluate(args, text)


def _evaluate(args: argparse.Namespace, text: str | None) -> Report:
    import yaml

    from vllm_qaic.graph import names
    from vllm_qaic.planner.settings import MAIN
    from vllm_qaic.tools.accuracy.evaluation import evaluate

    config = engine_arguments(args, max_logprobs=-1, disable_log_stats=True).create_engine_config()
    if config.model_config.runner_type == "pooling" and args.max_kl is not None:
        raise ConfigError("--max-kl is for a model that generates. An embedder has no KL.")
    result = evaluate(config, text, args.tokens)
    if file := args.write_node_precision_info:
        listed = yaml.safe_dump({names.FLOAT32_NODES: result.float32_values})
        file.write_text(listed, encoding="utf-8")
    keys = config.qaic_plan.main.config
    backend = config.qaic_backends[MAIN]
    errors = result.layer_errors
    data = {
        "model": args.model,
        "backend": backend.name,
        "mxfp6": keys.formats.mxfp6,
        "mxfp6_refine": keys.passes.mxfp6_refine and not config.qaic_pooling,
        "mxint8_kv": keys.formats.mxint8_kv,
        "text": args.text,
        "texts": result.texts,
        **result.figures,
        "layers": [
            {"layer": name, result.measure: errors[name]}
            for name in sorted(errors, key=errors.__getitem__, reverse=True)
        ],
        "overflows": [
            {"value": found.value, "module": found.module, "peak": found.peak}
            for found in result.overflows
        ],
        # A NaN fails too.
        "passed": args.max_kl is None or result.figures["mean_kl"] <= args.max_kl,
    }
    return Report(data, _describe(data, args, backend.arithmetic), data["passed"])


def _describe(data: dict[str, Any], args: argparse.Namespace, arithmetic: str) -> str:
    from vllm_qaic.tools.accuracy.by_layer import layer_of

    weights = "MXFP6" + ", refined" * data["mxfp6_refine"] if data["mxfp6"] else "unquantised"
    formats = f"weights {weights}{'; KV cache MXINT8' * data['mxint8_kv']}"
    rows = [
        ("Model", data["model"]),
        ("Back end", f"{data['backend']}: {formats}; arithmetic {arithmetic}"),
        ("Compared", f"{data['tokens']} tokens of {data['texts']} text(s)"),
        *((label, f"{data[key]:.5g}") for key, label in _LABELS.items() if key in data),
    ]
    lines = [table(rows), ""]
    if layers := data["layers"][:_LAYERS_SHOWN]:
        what = "KL" if "kl" in layers[0] else "cosine distance"
        lines.append(f"The layers that add most error, by the {what} with only that one rounded:")
        lines += [table([(f"  {n}", f"{e:.2g}") for n, e in map(dict.values, layers)]), ""]
    peaks: dict[str, float] = {}
    for found in data["overflows"]:
        layer = layer_of(found["module"])
        peaks[layer] = max(found["peak"], peaks.get(layer, 0))
    if peaks:
        lines.append("These layers overflow fp16, so a card would give wrong answers:")
        lines.append(table([(f"  {name}", f"up to {peak:.3g}") for name, peak in peaks.items()]))
    else:
        lines.append("No value overflows fp16 on this text.")
    if file := args.write_node_precision_info:
        lines.append(f"Wrote {file}. Name it in node_precision_info, with the same other flags.")
    elif peaks:
        lines.append("--write-node-precision-info FILE writes the list that keeps them in float32.")
    if not data["passed"]:
        lines.append(f"The mean KL is above --max-kl {args.max_kl:g}.")
    return "\n".join(lines)


def _require_writable(file: Path) -> None:
    is_new = not os.path.lexists(file)
    try:
        file.open("ab").close()
    except OSError as error:
        raise ConfigError(f"--write-node-precision-info: cannot write {file} ({error}).") from None
    if is_new:
        file.unlink()


def _read(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--text: cannot read {file} as UTF-8 ({error}).") from None
    if "\0" in text:
        raise ConfigError(f"--text: {file} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    if not text.strip():
        raise ConfigError(f"--text: {file} is empty.")
    return text.strip()
