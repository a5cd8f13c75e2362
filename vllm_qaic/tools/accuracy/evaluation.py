"""The steps of `vllm-qaic eval`."""

from typing import TYPE_CHECKING, NamedTuple

from vllm import LLMEngine

from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.refine.channels import outlier_channels
from vllm_qaic.features.refine.graph import Refine
from vllm_qaic.features.refine.oracle import oracle
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import MAIN
from vllm_qaic.program.build import Build
from vllm_qaic.program.programs import build_of
from vllm_qaic.tools.accuracy.by_layer import round_each_layer
from vllm_qaic.tools.accuracy.decoder import DecoderComparison
from vllm_qaic.tools.accuracy.embedder import EmbedderComparison
from vllm_qaic.tools.accuracy.fp16 import overflows_of
from vllm_qaic.tools.accuracy.overflow import Overflow

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from vllm.config import VllmConfig

# The layers are ranked on so many tokens.
_RANKED_TOKENS = 64
# The graph is searched for overflows on so many of the texts.
_SEARCHED_TEXTS = 4


class Evaluation(NamedTuple):
    """How an engine's results differ from transformers' in float32."""

    texts: int
    figures: dict[str, float]
    # The error with only one layer's weights rounded, for each, and the name of its measure.
    layer_errors: dict[str, float]
    measure: str
    overflows: list[Overflow]
    # A list for node_precision_info that leaves none of those.
    float32_values: list[str]


def evaluate(config: "VllmConfig", text: str | None, tokens: int) -> Evaluation:
    """Start the engine, and compare it with transformers on `text` or on the model's own."""
    _refuse_unsupported(config, text)
    plan: Plan = config.qaic_plan
    build = build_of(config, plan, MAIN)
    # vLLM forks its engine, which must happen before torch has started any thread.
    engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
    try:
        with oracle(build.checkpoint, plan.spec.task) as model:
            kind = EmbedderComparison if plan.settings.pooling else DecoderComparison
            comparison = kind(engine, model)
            texts = comparison.texts(text, tokens)
            figures = comparison.compare(texts)
            errors = _layer_errors(build, model, comparison, texts[0][:_RANKED_TOKENS])
    finally:
        engine.engine_core.shutdown()
    overflows, listed = overflows_of(plan, build, texts[:_SEARCHED_TEXTS])
    return Evaluation(len(texts), figures, errors, comparison.measure, overflows, listed)


def _layer_errors(
    build: Build,
    model: "PreTrainedModel",
    comparison: DecoderComparison | EmbedderComparison,
    sample: list[int],
) -> dict[str, float]:
    if not build.spec.formats.mxfp6:
        return {}
    is_refined = build.spec.find(Refine)
    channels = (
        outlier_channels(build.checkpoint, build.model, build.store, "") if is_refined else {}
    )
    exact, rounded = round_each_layer(
        model, list(build.model.linears), channels, lambda copies: comparison.run([sample] * copies)
    )
    return {name: comparison.error(exact, own) for name, own in rounded.items()}


def _refuse_unsupported(config: "VllmConfig", text: str | None) -> None:
    plan = config.qaic_plan
    model = config.model_config
    pools = plan.settings.task != "generate"
    pooling = plan.settings.pooling
    for what, applies in {
        "the timed back end, which computes nothing": not plan.device.computes,
        "speech": model.is_encoder_decoder,
        "a classifier, a reranker or a vector for each token": pooling and pooling.task != "embed",
        "load_format dummy, whose weights are random": config.load_config.load_format == "dummy",
        "kv_transfer_config": config.kv_transfer_config,
        "an engine that only encodes images": plan.settings.task == "encode",
    }.items():
        if applies:
            raise UnsupportedError(f"eval does not support {what}.")
    if model.max_logprobs != -1 or not model.logprobs_mode.endswith("logprobs"):
        raise ConfigError("eval needs every logprob. Remove --max-logprobs and --logprobs-mode.")
    if (text or pools) and model.skip_tokenizer_init:
        raise ConfigError("Text needs a tokenizer. Remove --skip-tokenizer-init.")
    if model.max_model_len < 3:
        raise ConfigError("eval needs a max_model_len of 3 or more.")
