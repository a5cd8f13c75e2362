"""Check a precompiled program, which qpc_path names, against the engine's settings."""

from typing import TYPE_CHECKING

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import ConfigError
from vllm_qaic.program.description import Description

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def check_precompiled(
    description: Description,
    spec: ProgramSpec,
    config: QaicConfig,
    vllm_config: "VllmConfig",
    context: int,
) -> None:
    """Raise a ConfigError if the engine asks for more than the program has. It may use less."""
    batch = vllm_config.scheduler_config.max_num_seqs
    chunk = asked_chunk(config, vllm_config)
    # A program from the vendor's tools does not say what format its weights have.
    lacks_mxfp6 = not spec.mxfp6 and description.chips is not None
    wants_ccl = config.ccl_enabled or config.prefill_contexts or config.decode_contexts
    for wrong, asked, compiled in (
        (context > spec.ctx_len, f"max_model_len={context}", f"a context of {spec.ctx_len}"),
        (batch > spec.slots, f"max_num_seqs={batch}", f"{spec.slots} slot(s)"),
        (
            chunk and min(chunk, context) != min(spec.chunk, context),
            f"a prefill chunk of {chunk}",
            f"one of {spec.chunk}",
        ),
        (config.mxfp6 and lacks_mxfp6, "mxfp6", "unquantised weights"),
        (config.mxfp6_refine and not spec.refined, "mxfp6_refine", "weights without it"),
        (config.mxint8_kv and not spec.mxint8_kv, "mxint8", "an unquantised KV cache"),
        (config.include_sampler and not spec.sampler, "aic_include_sampler", "no sampler"),
        (
            config.sample_without_top_k and not (spec.sampler and spec.sampler.without_top_k),
            "sample_without_top_k",
            "no such sampler",
        ),
        (config.paged_kv and not spec.pages, "paged_kv", "slots"),
        (config.mixed_batches and not spec.mixes, "mixed_batches", "no shape for them"),
        (wants_ccl and not spec.shapes[0].context, "compute context lengths", "none"),
    ):
        if wrong:
            raise mismatch(config, asked, compiled)


def mismatch(config: QaicConfig, asked: str, compiled: str) -> ConfigError:
    """The error for a setting that the precompiled program cannot meet."""
    return ConfigError(
        f"The engine asks for {asked}, but the program in {config.qpc_path} has "
        f"{compiled}. Leave that setting out, or compile again."
    )


def asked_chunk(config: QaicConfig, vllm_config: "VllmConfig") -> int:
    """The prefill chunk that the user set, by the plugin's key or by vLLM's. 0 if neither."""
    return config.prefill_seq_len or vllm_config.scheduler_config.long_prefill_token_threshold
