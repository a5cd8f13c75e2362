"""How much room a program gets for LoRA adapters."""

from collections.abc import Sequence

from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.models.info import ModelInfo

MAX_LORAS = 256


def choose_adapters(model: ModelInfo, count: int, rank: int, targets: Sequence[str]) -> Adapters:
    """Room for `count` adapters of the modules that `targets` names, or else of all."""
    if count > MAX_LORAS:
        raise ConfigError(f"max_loras={count} is above {MAX_LORAS}, the limit.")
    kinds = {name.rpartition(".")[2] for name in model.projections}
    if unknown := sorted(set(targets) - kinds):
        raise ConfigError(
            f"lora_target_modules has {unknown[0]!r}. Choose from {', '.join(sorted(kinds))}."
        )
    return Adapters(count, rank, tuple(sorted(targets or kinds)))


def adapter_widths(model: ModelInfo, adapters: Adapters) -> dict[str, tuple[int, int]]:
    """The input and output width of each module that can be adapted."""
    return {name: pair for name, pair in model.projections.items() if adapters.adapts(name)}


def adapter_elements(model: ModelInfo, adapters: Adapters) -> int:
    """How many numbers the device holds for all the adapters, the zeros of index 0 included."""
    widths = sum(map(sum, adapter_widths(model, adapters).values()))
    return (adapters.max_loras + 1) * adapters.rank * widths
