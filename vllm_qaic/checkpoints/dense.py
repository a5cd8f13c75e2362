"""A linear layer that the host applies to a program's output."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dense:
    """A Dense module of sentence-transformers: a linear layer and its activation."""

    # The bytes of a safetensors file, which can travel to the worker with the plan.
    weights: bytes
    activation: str
