"""The parsed settings, in groups. None always means that the user left the choice to the plugin."""

import dataclasses
import enum
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from vllm_qaic.errors import ConfigError

# A second value for one of these would make a program that the runner misreads.
_OWN_FLAGS = (
    "m",
    "aic-hw",
    "aic-binary-dir",
    "convert-to-fp16",
    "retained-state",
    "network-specialization-config",
    "custom-io-list-file",
)


@dataclass(frozen=True)
class DeviceSettings:
    """The back end, and how it runs a program."""

    backend: Literal["auto", "card", "sim", "reference", "timed"] = "auto"
    # The product whose timing the timed back end has.
    card: str = "pro"
    sdk_dir: Path = Path("/opt/qti-aic")
    max_cpu_threads: int | None = None
    run_timeout_s: float = 300.0
    prefill_queue_len: int | None = None
    runtime_debug: bool = False
    reference_fp16: bool = False
    compile_timeout_s: float = 12 * 3600.0
    card_trial: bool = True
    use_tuning: bool = True


@dataclass(frozen=True)
class ChipSettings:
    """The chips that a program is divided among."""

    device_group: tuple[int, ...] | None = None
    # Of one replica. With a device_group, that is its equal share.
    num_devices: int | None = None
    # On this host.
    replicas: int = 1
    expert_parallel: bool = False
    # Of each chip, for all the engine's programs together.
    max_cores: int | None = None

    @property
    def count(self) -> int:
        """How many chips one replica has."""
        return self.num_devices or 1


@dataclass(frozen=True)
class Formats:
    """The number formats of the matmuls' weights and of the KV cache."""

    mxfp6: bool = False
    mxint8_kv: bool = False


@dataclass(frozen=True)
class ShapeSettings:
    """The shapes that a decoder is compiled for."""

    prefill_only: bool | None = None
    prefill_seq_len: int | None = None
    ccl_enabled: bool | None = None
    prefill_contexts: tuple[int, ...] = ()
    decode_contexts: tuple[int, ...] = ()
    decode_batch_sizes: tuple[int, ...] = ()

    @property
    def asks_for_contexts(self) -> bool:
        """Whether the user wants compute context lengths. A long context has them by default."""
        return bool(self.ccl_enabled or self.prefill_contexts or self.decode_contexts)


@dataclass(frozen=True)
class PassSettings:
    """The passes that a program gets only if they are asked for, and those that it must not get."""

    preset: Literal["default", "baseline"] = "default"
    skip_passes: tuple[str, ...] = ()
    expert_form: Literal["gathered", "dense", "lanes"] | None = None
    mxfp6_refine: bool = False
    paged_kv: bool = False
    mixed_batches: bool = False
    subfunctions: bool = False

    @property
    def is_baseline(self) -> bool:
        """Whether the program must keep to what the vendor's tools would build."""
        return self.preset == "baseline"


@dataclass(frozen=True)
class SamplerSettings:
    """Sampling on the device."""

    include_sampler: bool = False
    guided_sampler: bool = False
    max_top_k: int | None = None
    sample_without_top_k: bool = False


@dataclass(frozen=True)
class PoolingKeys:
    """Embedding, classifying and scoring."""

    pooling_device: str | None = None
    pooling_method: str | None = None
    task: str | None = None
    normalize: bool | None = None
    softmax: bool | None = None
    add_prompt: bool | None = None
    embed_seq_len: tuple[int, ...] = ()


@dataclass(frozen=True)
class VisionSettings:
    """The encoder of images or speech."""

    height: tuple[int, ...] = ()
    width: tuple[int, ...] = ()
    processor_kwargs: str = "{}"
    skip_vision: bool = False
    skip_lang: bool = False
    encoder_ctx_len: int | None = None
    encoder_device_group: tuple[int, ...] | None = None


@dataclass(frozen=True)
class SpeculationKeys:
    """Speculative decoding."""

    adaptive_speculation: bool = True
    # The chance that the timed back end accepts each draft.
    acceptance_rate: float | None = None
    # The names of the settings that were given for a draft model.
    draft_settings: tuple[str, ...] = ()


@dataclass(frozen=True)
class RepeatedArguments:
    """The vendor's keys that repeat an engine argument. They are only checked against it."""

    ctx_len: int | None = None
    batch_size: int | None = None
    full_batch_size: int | None = None
    draft_count: int | None = None


class Purpose(enum.Enum):
    """What a process makes an engine's config for."""

    SERVE = enum.auto()
    # It starts no worker itself, so it needs no weights, and its chips may be taken or elsewhere.
    FRONTEND = enum.auto()
    # `vllm-qaic plan` calls the planner itself, for a card that need not be there.
    SIZING = enum.auto()


@dataclass(frozen=True)
class ProgramSettings:
    """Where the program comes from, and what becomes of it."""

    qpc_path: Path | None = None
    compile_only: bool = False
    # The product to compile for, whatever chips the host has.
    target_card: str | None = None
    purpose: Purpose = Purpose.SERVE


@dataclass(frozen=True)
class CompilerOptions:
    """The settings that are passed to the card's compiler."""

    num_cores: int | None = None
    depth_first: bool = True
    mos: int | None = None
    mdts_mos: int | None = None
    stages: int = 1
    # The planner switches it off for a program whose state no feature copies.
    split_retained_state_io: bool | None = None
    # False also leaves out the list that some families get by default.
    node_precision_info: Path | Literal[False] | None = None
    mdp_load_partition_config: Path | None = None
    # Sorted (name, value) pairs, no leading dash: ("aic-hw-version", "ai200"), ("v", None).
    extra_args: tuple[tuple[str, str | None], ...] = ()
    # "draft" or "encoder", unless the options are for a model's decoder or its pooling.
    role: str = ""
    # The main program's node_precision_info. Its names that start with `role:` are for this one.
    main_float32_list: Path | None = None

    def for_role(self, role: str, main: "CompilerOptions") -> "CompilerOptions":
        """These options for an engine's draft or encoder, given those of its main program."""
        listed = main.node_precision_info or None
        own = None if self.node_precision_info == listed else self.node_precision_info
        return replace(self, node_precision_info=own, role=role, main_float32_list=listed)

    def check(self, chips: int, cores: int) -> None:
        """Raise a ConfigError unless these options suit so many chips of so many cores."""
        for flag, _ in self.extra_args:
            if flag.lower() in _OWN_FLAGS:
                raise ConfigError(f"compiler_args has -{flag}, which the plugin sets. Remove it.")
        if self.num_cores and self.num_cores > cores:
            raise ConfigError(f"num_cores is {self.num_cores}, but a chip has {cores}.")
        if chips % self.stages:
            raise ConfigError(f"stages={self.stages} must divide the {chips} chip(s) evenly.")


@dataclass(frozen=True)
class QaicConfig:
    """All of the plugin's own settings. `tables.SETTINGS` has the user's names for each field."""

    device: DeviceSettings = DeviceSettings()
    chips: ChipSettings = ChipSettings()
    formats: Formats = Formats()
    shapes: ShapeSettings = ShapeSettings()
    passes: PassSettings = PassSettings()
    sampler: SamplerSettings = SamplerSettings()
    pooling: PoolingKeys = PoolingKeys()
    vision: VisionSettings = VisionSettings()
    speculation: SpeculationKeys = SpeculationKeys()
    repeated: RepeatedArguments = RepeatedArguments()
    program: ProgramSettings = ProgramSettings()
    compiler: CompilerOptions = CompilerOptions()
    # Each adapter's name and path.
    lora_modules: tuple[tuple[str, str], ...] = ()
    # A line for each accepted setting that can have no effect.
    notes: tuple[str, ...] = ()
    # The fields, and the compiler's `-flags`, that the user has set, if only to their defaults.
    explicit: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    def value(self, name: str) -> object:
        """The value of a field, in whichever group it is."""
        return getattr(getattr(self, _GROUPS[name]) if name in _GROUPS else self, name)

    def updated(self, **fields: Any) -> "QaicConfig":
        """A copy with other values for some fields or whole groups."""
        config = self
        for name, value in fields.items():
            if group := _GROUPS.get(name):
                config = replace(
                    config, **{group: replace(getattr(config, group), **{name: value})}
                )
            else:
                config = replace(config, **{name: value})
        return config


# The group of each field.
_GROUPS = {
    field.name: group.name
    for group in dataclasses.fields(QaicConfig)
    if dataclasses.is_dataclass(group.default)
    for field in dataclasses.fields(group.default)
}
