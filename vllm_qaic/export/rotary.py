"""RoPE as constant tables. In the card's fp16, an angle past position 2048 would be wrong."""

import inspect
from typing import Any

import torch


class RotaryTable(torch.nn.Module):
    """Holds what a model's own rotary module gives for every position and type of layer."""

    def __init__(self, rotary: Any, positions: int) -> None:
        super().__init__()
        by_layer = "layer_type" in inspect.signature(rotary.forward).parameters
        for layer_type in sorted(set(rotary.config.layer_types)) if by_layer else [None]:
            more = [layer_type] if by_layer else []
            tables = rotary(torch.empty(0), torch.arange(positions)[None], *more)
            for number, table in enumerate(tables):
                self.register_buffer(f"{layer_type or 'table'}_{number}", table[0])

    def forward(
        self, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
    ) -> tuple[torch.Tensor, ...]:
        # For text, the three axes of M-RoPE are alike.
        positions = position_ids[0] if position_ids.ndim == 3 else position_ids
        tables = (getattr(self, f"{layer_type or 'table'}_{number}") for number in range(2))
        return tuple(torch.nn.functional.embedding(positions, table) for table in tables)


def tabulate_rotary(model: torch.nn.Module, positions: int) -> None:
    for name, module in list(model.named_modules()):
        if type(module).__name__.endswith("RotaryEmbedding"):
            model.set_submodule(name, RotaryTable(module, positions))
