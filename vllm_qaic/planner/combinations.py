"""Every pair of features that do not work together. docs/combinations.md is made from this."""

from typing import NamedTuple

from vllm_qaic.config.corrections import with_correction
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.errors import EncoderError, UnsupportedError
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.planner import features as f
from vllm_qaic.planner.features import Engine, Feature
from vllm_qaic.planner.settings import Settings


class Conflict(NamedTuple):
    """Beside the second feature, the first is refused or gives way."""

    first: Feature
    second: Feature
    reason: str
    gives_way: bool = False
    # With this feature, the two work together after all.
    unless: Feature | None = None


_NO_STATE = "a pooled text keeps no state and draws no token"
_OTHER_STATE = "its sequences have state beside the KV cache"
_SLICES = "it copies slices of the card's state"
_NOT_COMPILED = "the vendor's tools never compile the two into one program"
_ONE_PHASE = "such a program does not decode"
_NOT_SHOWN = "no card has shown the graph that it needs"
_MORE_SHAPES = "it needs more than the vendor's two shapes and three inputs"

CONFLICTS = (
    *(
        Conflict(feature, f.BASELINE, _NOT_SHOWN, unless=f.TEXT_POOLING)
        for feature in (f.PAGED_KV, f.MIXED_BATCHES, f.REFINE, f.SUBFUNCTIONS, f.DENSE_EXPERTS)
    ),
    *(
        Conflict(feature, f.BASELINE, _MORE_SHAPES, unless=f.TEXT_POOLING)
        for feature in (
            f.LORA,
            f.SPECULATION,
            f.SAMPLER,
            f.PROMPT_EMBEDS,
            f.CONTEXTS,
            f.BATCH_SIZES,
        )
    ),
    Conflict(f.DEVICE_POOLING, f.BASELINE, _NOT_SHOWN),
    Conflict(f.BASELINE, f.IMAGES, "their vectors need a further input"),
    Conflict(f.PREFIX_CACHING, f.BASELINE, "the vendor's plugin has none", gives_way=True),
    Conflict(f.LORA, f.POOLING, "only a decoder's graph takes adapters"),
    Conflict(f.LORA, f.WHISPER, "Whisper's adapters change its encoder too"),
    Conflict(f.LORA, f.REUSED_LAYERS, "the adapter must be merged into the checkpoint"),
    Conflict(f.LORA, f.NO_SLICES, _SLICES, unless=f.VENDORS_PROGRAM),
    Conflict(f.SPECULATION, f.TEXT_POOLING, _NO_STATE),
    Conflict(f.SPECULATION, f.PREFILL_ONLY, _ONE_PHASE, unless=f.DRAFT_HEAD),
    Conflict(f.DRAFT_MODEL, f.MEDIA, "the draft would not get the encoder's output"),
    Conflict(f.DRAFT_MODEL, f.RECURRENT_DRAFT, "it could not take back a rejected draft"),
    Conflict(f.DRAFT_HEAD, f.WHISPER, "no head is published for it"),
    Conflict(f.DRAFT_REFINE, f.DRAFT_HEAD, "a head cannot run alone to be calibrated"),
    Conflict(f.KV_TRANSFER, f.TEXT_POOLING, _NO_STATE),
    Conflict(f.KV_TRANSFER, f.WHISPER, _OTHER_STATE),
    Conflict(f.KV_TRANSFER, f.NO_SLICES, _SLICES),
    Conflict(f.POOL_SIZE, f.TEXT_POOLING, _NO_STATE),
    Conflict(f.PROCESSORS, f.POOLING, _NO_STATE),
    Conflict(f.PROMPT_EMBEDS, f.POOLING, "only a decoder that generates has the input"),
    Conflict(f.PROMPT_EMBEDS, f.READS_TOKEN_IDS, "a vector cannot stand in for its token"),
    Conflict(f.PAGED_KV, f.RECURRENT, _OTHER_STATE, unless=f.POOLING),
    Conflict(f.PAGED_KV, f.WHISPER, _OTHER_STATE),
    Conflict(
        f.PAGED_KV,
        f.JOINED_IMAGES,
        "a run must reach blocks that vLLM has not given yet",
        unless=f.POOLING,
    ),
    Conflict(f.MIXED_BATCHES, f.RECURRENT, _OTHER_STATE, unless=f.POOLING),
    Conflict(f.MIXED_BATCHES, f.WHISPER, _OTHER_STATE),
    Conflict(f.MIXED_BATCHES, f.PREFILL_ONLY, _ONE_PHASE, unless=f.POOLING),
    Conflict(f.BATCH_SIZES, f.PREFILL_ONLY, _ONE_PHASE, unless=f.POOLING),
    Conflict(f.REFINE, f.WHISPER, "its calibration takes only text"),
    Conflict(f.STAGES, f.TEXT_POOLING, "stages are cut at the layers that keep state"),
    Conflict(f.EXPERT_PARALLEL, f.POOLING, "it makes stages, which are for a model that generates"),
    Conflict(f.POOLING, f.RECURRENT, "their state needs a decoder's program", unless=f.MEDIA),
    Conflict(f.POOLING, f.WHISPER, "its encoder feeds only its own decoder"),
    Conflict(f.WHISPER, f.NO_SLICES, _SLICES),
    Conflict(f.MM_EMBEDS, f.PIXELS_ONLY, "its processor takes only images or sound"),
    Conflict(f.SKIP_VISION, f.WHISPER, "it cannot do without its encoder"),
    Conflict(f.SKIP_VISION, f.POOLING, "the encoder is that engine's only program"),
    Conflict(f.SKIP_LANG, f.GENERATION, "the decoder is that engine's main program"),
    Conflict(f.CONTEXTS, f.SPECULATION, _NOT_COMPILED, gives_way=True),
    Conflict(f.CONTEXTS, f.NO_ATTENTION, "its runs cost the same at any position"),
    Conflict(f.CONTEXTS, f.JOINED_IMAGES, "an image must fit in one run", unless=f.POOLING),
    Conflict(f.SAMPLER, f.SPECULATION, _NOT_COMPILED, gives_way=True),
    Conflict(f.NUCLEUS, f.NO_FLOAT32, "its sums over the vocabulary need float32"),
    Conflict(f.MIXED_BATCHES, f.SAMPLER, "no shape has both", unless=f.POOLING),
    Conflict(f.PREFIX_CACHING, f.WHISPER, "each prompt's KV depends on its clip", gives_way=True),
    Conflict(f.PREFIX_CACHING, f.NO_SLICES, _SLICES, gives_way=True, unless=f.PAGED_KV),
    Conflict(
        f.PREFIX_CACHING,
        f.PRIORITISED_MEDIA,
        "vLLM can then report a hit that was never computed, and withhold its image",
        gives_way=True,
    ),
    Conflict(
        f.PREFIX_CACHING,
        f.CONSUMED_IMAGES,
        "a hit in a prompt that was handed off is computed again, and vLLM omits its images",
        gives_way=True,
    ),
)


def resolve_conflicts(
    settings: Settings, model: ModelInfo, device: DeviceInfo
) -> tuple[Settings, list[str]]:
    """The settings without the features that give way, and a note on each of those.

    Raises an UnsupportedError for the first pair that is refused.
    """
    notes = []
    for first, second, reason, gives_way, unless in CONFLICTS:
        engine = Engine(settings, model, device)
        if not second.is_on(engine) or (unless and unless.is_on(engine)):
            continue
        if first.is_on(engine):
            if not gives_way:
                kind = EncoderError if second in (f.MEDIA, f.IMAGES) else UnsupportedError
                error = kind(
                    f"For {model.family}, {first.name} does not work with {second.name}: "
                    f"{reason}. Do without {first.name}."
                )
                argument = first.argument or second.argument
                raise with_correction(error, **{argument: None}) if argument else error
            notes.append(f"{first.name} is off, with {second.name}: {reason}")
        # Also if it was not asked for, since the planner may switch it on by default.
        if gives_way and first.switch_off:
            settings = first.switch_off(settings)
    return settings, notes
