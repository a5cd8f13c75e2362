"""Complex numbers as pairs of real tensors, for a RoPE that is written with them."""

import contextlib
from dataclasses import dataclass

import torch

from vllm_qaic.export.swap import swapped


@dataclass(frozen=True)
class Complex:
    """Stands for a complex tensor, which neither the tracer nor a card takes."""

    real: torch.Tensor
    imag: torch.Tensor

    @property
    def device(self) -> torch.device:
        """The device of both parts."""
        return self.real.device

    @property
    def shape(self) -> torch.Size:
        """The shape of both parts."""
        return self.real.shape

    @property
    def ndim(self) -> int:
        """The number of axes of both parts."""
        return self.real.ndim

    def to(self, device: torch.device) -> "Complex":
        """Move both parts to a device."""
        return Complex(self.real.to(device), self.imag.to(device))

    def unsqueeze(self, axis: int) -> "Complex":
        """Give both parts one more axis."""
        return Complex(self.real.unsqueeze(axis), self.imag.unsqueeze(axis))

    def __getitem__(self, index: tuple[slice | None, ...]) -> "Complex":
        return Complex(self.real[index], self.imag[index])

    def __mul__(self, other: "Complex") -> "Complex":
        real = self.real * other.real - self.imag * other.imag
        imag = self.real * other.imag + self.imag * other.real
        return Complex(real, imag)


def real_arithmetic() -> contextlib.AbstractContextManager[None]:
    """Within this context, torch views pairs of numbers as a `Complex`, and back."""
    return swapped(
        torch,
        view_as_complex=lambda pairs: Complex(pairs[..., 0], pairs[..., 1]),
        view_as_real=lambda number: torch.stack([number.real, number.imag], dim=-1),
    )
