"""All that the user has asked of an engine. `frontend/settings.py` reads it from vLLM's config."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vllm_qaic.config import QaicConfig
from vllm_qaic.features.kv_transfer.settings import KVTransferSettings
from vllm_qaic.features.pooling.modules import Modules
from vllm_qaic.features.spec_decode.methods import Draft, Method
from vllm_qaic.graph.spec import Spec
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.models.record import ModelRecord

# An engine's programs. The last two are also the subfolders of a precompiled one.
MAIN = "main"
DRAFT = "draft"
ENCODER = "encoder"


class ContextRule(enum.Enum):
    """How the user has set max_model_len."""

    GIVEN = enum.auto()
    UNSET = enum.auto()
    # As -1: the longest that fits.
    LONGEST = enum.auto()


class CacheSettings(NamedTuple):
    """vLLM's settings for KV blocks."""

    block_size: int = 16
    prefix_caching: bool = False
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None


class SpeculationSettings(NamedTuple):
    """speculative_config."""

    method: Method
    drafts: int
    is_greedy: bool = True
    # The keys and the model of the program that drafts, if there is one.
    config: QaicConfig | None = None
    model: ModelInfo | None = None


class LoraSettings(NamedTuple):
    """vLLM's settings for LoRA."""

    max_loras: int
    max_lora_rank: int
    # Empty for all that the model has.
    target_modules: tuple[str, ...] = ()
    # The highest rank of the adapters in `lora_modules`.
    listed_rank: int = 0


class MediaSettings(NamedTuple):
    """What an engine takes beside text."""

    # vLLM's names for the kinds of item whose limit is above 0.
    modalities: tuple[str, ...]
    # For an encoder that takes any size: its buckets, in tokens.
    lengths: tuple[int, ...] = ()
    enable_mm_embeds: bool = False


class PoolingSettings(NamedTuple):
    """How texts are pooled, by the user's settings and the model's sentence-transformers files."""

    # The task of the engine's requests, and all that the model could have.
    task: str
    tasks: tuple[str, ...]
    method: str
    modules: Modules
    # The length to which sentence-transformers cuts a text, if the files say.
    saved_length: int | None = None
    # If transformers has the task's head: that model, and its task.
    classifier: tuple[ModelInfo, str] | None = None


@dataclass(frozen=True)
class Precompiled:
    """A program in qpc_path, as its program.json or its tensors describe it."""

    folder: Path
    backend: str
    spec: Spec
    # As much of the ModelSize as is known.
    size: dict[str, int]
    # None for a program from the vendor's tools, which does not say.
    chips: int | None
    # The vendor keeps a sliding window as a ring, where a position has no fixed index.
    has_rings: bool = False
    # The SHA-256 of each of the checkpoint's files, if known.
    weights: tuple[str, ...] = ()
    # None for a program from the vendor's tools, or from before version 3.
    model: ModelRecord | None = None
    # None unless the plugin has compiled it for a card, in version 4 or later.
    target: "CompiledFor | None" = None


@dataclass(frozen=True)
class CompiledFor:
    """The chips that a card's program needs, and the release of the SDK that compiled it."""

    hardware: str
    cores: int
    sdk: str


@dataclass(frozen=True)
class Settings:
    """The plugin's own keys, and the engine arguments that shape a program."""

    config: QaicConfig = QaicConfig()
    # With "encode", the engine only encodes images for a decoder in a second engine.
    task: Literal["generate", "pool", "encode"] = "generate"
    # max_model_len as vLLM has resolved it. Unless it is GIVEN, the plan may have less.
    context: int = 4096
    context_rule: ContextRule = ContextRule.GIVEN
    slots: int = 16
    # vLLM's long_prefill_token_threshold, or 0.
    threshold: int = 0
    token_budget: int = 2048
    performance_mode: str = "balanced"
    has_priorities: bool = False
    takes_prompt_embeds: bool = False
    has_logits_processors: bool = False
    cache: CacheSettings = field(default_factory=CacheSettings)
    speculation: SpeculationSettings | None = None
    lora: LoraSettings | None = None
    transfer: KVTransferSettings | None = None
    media: MediaSettings | None = None
    pooling: PoolingSettings | None = None
    # By MAIN, DRAFT and ENCODER.
    precompiled: Mapping[str, Precompiled] = field(default_factory=dict)

    @property
    def drafts(self) -> int:
        """num_speculative_tokens, or 0 with no speculation."""
        return self.speculation.drafts if self.speculation else 0

    @property
    def draft(self) -> Draft:
        """What drafts, beside a lookup."""
        return self.speculation.method.draft if self.speculation else Draft.NONE

    def with_keys(self, **fields: Any) -> "Settings":
        """A copy with other values for some fields of `config`."""
        return replace(self, config=self.config.updated(**fields))
