"""The settings that `tune` chooses among."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vllm_qaic.config.tables import COMPILER_ARGS
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.shapes import DEFAULT_CHUNK

_GRAPH_FORMS = ("BlockedAttention", "FourBitWeights", "KVCopies", "Rings")
_CHUNKS = (32, 64, 128, 256, 512)
# The vendor's own scripts pass these for some models.
_FLAGS = ("-user-tiled", "-size-split-granularity=512")


class Choice(NamedTuple):
    """A key of override_qaic_config, or one entry of a key that takes several."""

    key: str
    entry: str = ""


# The value of each choice that is not left at its default.
Chosen = Mapping[Choice, object]
# New values for one choice, or for two that pay only together.
Change = tuple[tuple[Choice, object], ...]


def choices_for(plan: Plan) -> dict[Choice, tuple[object, ...]]:
    """Each choice with its values, of which None is the default. Some may not suit the plan."""
    chips = plan.main.config.chips.count
    choices: dict[Choice, tuple[object, ...]] = {
        Choice("expert_form"): ("gathered", "dense", "lanes")
        if plan.main.model.size.experts
        else (),
        Choice("stages"): tuple(count for count in range(2, chips + 1) if chips % count == 0),
        Choice("prefill_seq_len"): _CHUNKS,
        Choice("mixed_batches"): (True,),
        **{Choice("skip_passes", name): (True,) for name in _GRAPH_FORMS},
        Choice("mos"): (1, 2, 4),
        Choice("mdts_mos"): (1,) if chips > 1 else (),
        Choice("aic_enable_depth_first"): (False,),
        **{Choice(COMPILER_ARGS, flag): (True,) for flag in _FLAGS},
    }
    return {choice: (*values, None) for choice, values in choices.items()}


def changes_for(plan: Plan) -> Iterator[Change]:
    """Each value of each choice. A pipeline needs several chunks of a prompt, so also shorter."""
    for choice, values in choices_for(plan).items():
        for value in values:
            yield ((choice, value),)
            if choice.key == "stages" and value and plan.main.decoder.chunk > DEFAULT_CHUNK:
                yield (choice, value), (Choice("prefill_seq_len"), DEFAULT_CHUNK)


def keys_of(chosen: Chosen) -> dict[str, object]:
    """The same as keys of override_qaic_config."""
    keys: dict[str, object] = {}
    for (key, entry), value in sorted(chosen.items()):
        keys[key] = f"{keys.get(key, '')} {entry}".strip() if entry else value
    return keys


def chosen_in(keys: Mapping[str, object], plan: Plan) -> Chosen:
    """The choices that these keys of override_qaic_config make."""
    given = (choice for choice in choices_for(plan) if choice.key in keys)
    return {c: True if c.entry else keys[c.key] for c in given if c.entry in str(keys[c.key])}
