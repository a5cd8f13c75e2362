"""serve.json, which has the engine's arguments and marks a folder as one to serve."""

from pathlib import Path
from typing import Any

import msgspec

from vllm_qaic.config import tables
from vllm_qaic.errors import ConfigError

SERVE_FILE = "serve.json"
FORMAT_VERSION = 1
# A folder may come from anyone, so it can set only plain settings: no code and no path.
ARGUMENTS = """
    async_scheduling block_size convert enable_chunked_prefill enable_expert_parallel enable_lora
    enable_mm_embeds enable_prefix_caching enable_prompt_embeds hf_overrides kv_cache_dtype
    language_model_only limit_mm_per_prompt long_prefill_token_threshold lora_target_modules
    max_lora_rank max_loras max_model_len max_num_batched_tokens max_num_seqs mm_processor_kwargs
    override_generation_config performance_mode pipeline_parallel_size pooler_config quantization
    runner served_model_name skip_tokenizer_init speculative_config tensor_parallel_size
""".split()  # noqa: SIM905
_FIELDS = """
    adaptive_speculation add_prompt embed_seq_len guided_sampler height include_sampler max_cores
    max_top_k mixed_batches mxfp6 mxfp6_refine mxint8_kv normalize paged_kv pooling_device
    pooling_method prefill_only prefill_seq_len processor_kwargs sample_without_top_k skip_lang
    skip_vision softmax stages task width
""".split()  # noqa: SIM905
KEYS = {
    key for key in tables.OVERRIDE_KEYS if getattr(tables.ROWS.get(key), "field", "") in _FIELDS
}


class Shipped(msgspec.Struct, forbid_unknown_fields=True):
    """The content of serve.json."""

    format_version: int
    # The model and the flags that `vllm-qaic compile` needs to make it again.
    source: list[str]
    arguments: dict[str, Any]
    # The plugin's keys, by their level in additional_config.
    keys: dict[str, dict[str, Any]]

    def write(self, folder: Path) -> None:
        """Write it into a program's folder."""
        (folder / SERVE_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(self)))


def read_shipped(folder: Path) -> Shipped | None:
    """None if the folder has no serve.json. Raises a ConfigError if that cannot be used."""
    if not (file := folder / SERVE_FILE).is_file():
        return None
    try:
        fields = msgspec.json.decode(file.read_text("utf-8-sig"), type=dict)
        if msgspec.convert(fields.get("format_version"), int) > FORMAT_VERSION:
            raise ConfigError(f"{file} is from a newer vllm-qaic. Upgrade, or compile again.")
        shipped = msgspec.convert(fields, Shipped)
    except ConfigError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is damaged ({error}). Copy it again.") from None
    others = shipped.arguments.keys() - ARGUMENTS
    others |= shipped.keys.keys() - {tables.OVERRIDES, tables.DRAFT_OVERRIDES}
    others |= {key for level in shipped.keys.values() for key in level} - KEYS
    if others:
        raise ConfigError(f"{file} may not set {min(others)!r}. Give that on the command line.")
    return shipped
