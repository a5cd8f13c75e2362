"""Keep the KV cache of each sliding-window layer as a ring."""

from typing import NamedTuple

import onnx_ir as ir


class RingSpec(NamedTuple):
    """The rings of a program."""

    # The places that a ring has beyond its window.
    slack: int


def use_rings(model: ir.Model, rings: RingSpec) -> None:
    """Turn the caches of the layers that have a window into rings."""
    raise NotImplementedError
