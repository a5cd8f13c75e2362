"""RoPE as constant tables. In the card's fp16, an angle past position 2048 would be wrong."""

import inspect

import torch

from vllm_qaic.export.complex_numbers import Complex
from vllm_qaic.models.rope_config import follow_vllm, rotary_modules


class RotaryTable(torch.nn.Module):
    """Replaces a rotary module with tables of its cos and sin, by position and type of layer.

    With several axes of position, as in M-RoPE, each column of a table follows one of them.
    """

    def __init__(self, rotary: torch.nn.Module, positions: int) -> None:
        super().__init__()
        by_layer = "layer_type" in inspect.signature(rotary.forward).parameters
        # A vision encoder gives [tokens, 2] positions, and M-RoPE [3, batch, tokens].
        self.axial = getattr(rotary, "rope_type", None) == "axial"
        text_axes = 3 if hasattr(rotary, "mrope_section") else 1
        axes = 2 if self.axial else text_axes

        def evaluate(by_axis: torch.Tensor, *more: str | None) -> list[torch.Tensor]:
            given = by_axis
            if axes > 1:
                given = by_axis.T if self.axial else by_axis[:, None]
            if self.axial and type(rotary).__name__.startswith("Gemma"):
                given = given[None]  # It alone takes a batch of images.
            result = rotary(torch.empty(0), given, *more)
            # DeepSeek-V2's gives cos + i sin.
            self.is_complex = isinstance(result, torch.Tensor) and result.is_complex()
            parts = (result.real, result.imag) if self.is_complex else result
            return [part.reshape(-1, part.shape[-1]) for part in parts]

        layer_types = sorted(set(rotary.config.layer_types)) if by_layer else [None]
        for layer_type in layer_types:
            every = torch.arange(positions).expand(axes, -1)
            tables = evaluate(every, layer_type) if by_layer else evaluate(every)
            for number, table in enumerate(tables):
                self.register_buffer(f"{layer_type or 'table'}_{number}", table)
        if axes > 1:
            sines = evaluate(torch.eye(axes, dtype=torch.int64))[1]
            self.register_buffer("columns", (sines != 0).float())

    def forward(
        self, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
    ) -> Complex | tuple[torch.Tensor, ...]:
        """Look up cos and sin for `position_ids`. `x` is unused."""

        def look_up(table: torch.Tensor) -> torch.Tensor:
            if not self.axial and position_ids.ndim == 2:
                return torch.nn.functional.embedding(position_ids, table)
            axes_last = position_ids if self.axial else position_ids.permute(1, 2, 0)
            return (torch.nn.functional.embedding(axes_last, table) * self.columns).sum(-2)

        parts = tuple(look_up(getattr(self, f"{layer_type or 'table'}_{n}")) for n in range(2))
        return Complex(*parts) if self.is_complex else parts


def tabulate_rotary(model: torch.nn.Module, positions: int) -> None:
    """Replace each rotary module of a model with a `RotaryTable` of `positions` rows."""
    for name, module in rotary_modules(model):
        follow_vllm(module, positions)
        model.set_submodule(name, RotaryTable(module, positions))
