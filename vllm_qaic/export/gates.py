"""Keep the experts' gate and up projections as two banks, as the vendor does and advises."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from vllm_qaic.checkpoints.four_bit import Codes
from vllm_qaic.checkpoints.lazy import Lazy
from vllm_qaic.errors import UnsupportedError

JOINED = "gate_up_proj"
PARTS = ("gate_proj", "up_proj")


@dataclass
class GateAndUp:
    """The two results, for a model's own code that expects to cut them out of one tensor."""

    gate: torch.Tensor
    up: torch.Tensor
    # Whether that code has taken every other column, and not the two halves.
    was_interleaved: bool = False

    def chunk(self, chunks: int, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The two halves."""
        return self.gate, self.up

    def __getitem__(self, index: object) -> torch.Tensor:
        """Every other column, from the first or from the second."""
        match index:
            case (_, slice(start=None | 0 | 1 as start, stop=None, step=2)):
                self.was_interleaved = True
                return self.up if start else self.gate
        raise UnsupportedError(f"The experts cut gate and up apart by {index}, which is not known.")


def interleaves(apply_gate: Callable[[GateAndUp], object]) -> bool:
    """Whether a model's code takes gate and up from alternate columns."""
    probe = GateAndUp(torch.ones(1, 1), torch.ones(1, 1))
    apply_gate(probe)
    return probe.was_interleaved


def split_gate_and_up(experts: torch.nn.Module, axis: int, is_interleaved: bool = False) -> None:
    """Replace the joined bank and any bias with one for each part. `axis` has their outputs."""
    for suffix, outputs in (("", axis), ("_bias", 1)):
        if (joined := getattr(experts, JOINED + suffix, None)) is None:
            continue
        delattr(experts, JOINED + suffix)
        half = joined.shape[outputs] // 2
        for number, name in enumerate(PARTS):
            own = (
                slice(number, None, 2)
                if is_interleaved
                else slice(number * half, (number + 1) * half)
            )
            part = joined.detach()[(slice(None),) * outputs + (own,)]
            if isinstance(joined, Lazy) and isinstance(part, Lazy) and joined.four_bit_bank:
                part.four_bit_bank = [
                    [pieces[number] if len(pieces) == 2 else _rows(pieces[0], own)]
                    for pieces in joined.four_bit_bank
                ]
            experts.register_buffer(name + suffix, part)


def _rows(read: Callable[[], Codes], rows: slice) -> Callable[[], Codes]:
    def part() -> Codes:
        codes, scales, zeros, groups = read()
        return Codes(codes[rows], scales[rows], zeros[rows], groups)

    return part
