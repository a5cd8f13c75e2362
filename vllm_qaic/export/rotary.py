"""RoPE as constant tables. In the card's fp16, an angle past position 2048 would be wrong."""

import torch


class RotaryTable(torch.nn.Module):
    """Holds what a model's own rotary module gives for every position."""

    def __init__(self, rotary: torch.nn.Module, positions: int) -> None:
        super().__init__()
        cos, sin = rotary(torch.empty(0, dtype=torch.float32), torch.arange(positions)[None])
        self.cos = torch.nn.Buffer(cos[0])
        self.sin = torch.nn.Buffer(sin[0])

    def forward(
        self, x: torch.Tensor, position_ids: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        lookup = torch.nn.functional.embedding
        return lookup(position_ids, self.cos), lookup(position_ids, self.sin)


def tabulate_rotary(model: torch.nn.Module, positions: int) -> None:
    for name, module in list(model.named_modules()):
        if type(module).__name__.endswith("RotaryEmbedding"):
            model.set_submodule(name, RotaryTable(module, positions))
