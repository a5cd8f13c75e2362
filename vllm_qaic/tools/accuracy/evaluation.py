"""The steps of `vllm-qaic eval`, and its report."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import yaml
from vllm import LLMEngine

from vllm_qaic.checkpoints.find import find_checkpoint
from vllm_qaic.cli.engine_flags import engine_arguments
from vllm_qaic.cli.output import Report, table
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.pooling.plan import PoolingPlan
from vllm_qaic.features.refine.channels import loudest_channels
from vllm_qaic.features.refine.oracle import oracle
from vllm_qaic.graph import names
from vllm_qaic.models.size import rounded_linears
from vllm_qaic.store import default_store
from vllm_qaic.tools.accuracy.by_layer import layer_of, round_each_layer
from vllm_qaic.tools.accuracy.decoder import DecoderComparison
from vllm_qaic.tools.accuracy.embedder import EmbedderComparison
from vllm_qaic.tools.accuracy.fp16 import overflows_of, plan_for_card
from vllm_qaic.tools.accuracy.overflow import Overflow

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The layers are ranked on so many tokens, and the text names so many of them.
_RANKED_TOKENS = 64
_LAYERS_SHOWN = 5
# The graph is searched for overflows on so many of the texts.
_SEARCHED_TEXTS = 4
_LABELS = {
    "mean_kl": "Mean KL",
    "worst_kl": "Worst KL",
    "top_token_agreement": "Same top token",
    "perplexity": "Perplexity",
    "float32_perplexity": "Perplexity in float32",
    "mean_cosine": "Mean cosine",
    "worst_cosine": "Worst cosine",
}


def evaluate(args: argparse.Namespace, text: str | None) -> Report:
    """Start the engine, and compare it with transformers on `text` or on the model's own."""
    arguments = engine_arguments(args, max_logprobs=-1, disable_log_stats=True)
    config = arguments.create_engine_config()
    _refuse_unsupported(config, args, text)
    plan = config.qaic_plan
    card_plan = plan_for_card(args, plan)
    checkpoint = find_checkpoint(config, config.model_config)
    # vLLM forks its engine, which must happen before torch has started any thread.
    engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
    try:
        with oracle(checkpoint, plan.spec.task) as model:
            kind = EmbedderComparison if isinstance(plan, PoolingPlan) else DecoderComparison
            comparison = kind(engine, model)
            texts = comparison.texts(text, args.tokens)
            figures = comparison.compare(texts)
            errors = {}
            if plan.spec.mxfp6:
                refined = plan.spec.refined
                channels = loudest_channels(checkpoint, default_store(), "") if refined else {}
                modules = list(rounded_linears(checkpoint.config, plan.spec.task))
                sample = texts[0][:_RANKED_TOKENS]
                exact, rounded = round_each_layer(
                    model, modules, channels, lambda copies: comparison.run([sample] * copies)
                )
                errors = {name: comparison.error(exact, own) for name, own in rounded.items()}
    finally:
        engine.engine_core.shutdown()
    overflows, listed = overflows_of(checkpoint, card_plan, texts[:_SEARCHED_TEXTS], args.model)
    if file := args.write_node_precision_info:
        file.write_text(yaml.safe_dump({names.FLOAT32_NODES: listed}), encoding="utf-8")
    data = {
        "model": args.model,
        "backend": plan.backend.name,
        "mxfp6": plan.spec.mxfp6,
        "mxfp6_refine": plan.spec.refined,
        "mxint8_kv": plan.config.mxint8_kv,
        "text": args.text,
        "texts": len(texts),
        **figures,
        "layers": [
            {"layer": name, comparison.measure: errors[name]}
            for name in sorted(errors, key=errors.__getitem__, reverse=True)
        ],
        "overflows": [
            {"value": found.value, "module": found.module, "peak": found.peak}
            for found in overflows
        ],
        # A NaN fails too.
        "passed": args.max_kl is None or figures["mean_kl"] <= args.max_kl,
    }
    return Report(data, _describe(data, overflows, args, plan.backend.arithmetic), data["passed"])


def _refuse_unsupported(config: "VllmConfig", args: argparse.Namespace, text: str | None) -> None:
    plan = config.qaic_plan
    model = config.model_config
    pools = isinstance(plan, PoolingPlan)
    for what, applies in {
        "the timed back end, which computes nothing": not plan.backend.computes,
        "speech": model.is_encoder_decoder,
        "a classifier, a reranker or a vector for each token": pools and plan.task != "embed",
        "load_format dummy, whose weights are random": config.load_config.load_format == "dummy",
        "kv_transfer_config": config.kv_transfer_config,
        "an engine that only encodes images": pools and plan.multimodal,
    }.items():
        if applies:
            raise UnsupportedError(f"eval does not support {what}.")
    if pools and args.max_kl is not None:
        raise ConfigError("--max-kl is for a model that generates. An embedder has no KL.")
    if model.max_logprobs != -1 or not model.logprobs_mode.endswith("logprobs"):
        raise ConfigError("eval needs every logprob. Remove --max-logprobs and --logprobs-mode.")
    if (text or pools) and model.skip_tokenizer_init:
        raise ConfigError("Text needs a tokenizer. Remove --skip-tokenizer-init.")
    if model.max_model_len < 3:
        raise ConfigError("eval needs a max_model_len of 3 or more.")


def _describe(
    data: dict[str, Any], overflows: Sequence[Overflow], args: argparse.Namespace, arithmetic: str
) -> str:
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
    for found in overflows:
        peaks[layer_of(found.module)] = max(found.peak, peaks.get(layer_of(found.module), 0))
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
