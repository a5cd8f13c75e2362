"""Give a mixture of experts the bodies that read only the experts which a run needs."""

from typing import NamedTuple

import onnx_ir as ir


class ExpertSpec(NamedTuple):
    """How a program applies its experts."""

    # Runs of at most so many tokens gather their experts.
    gather_up_to: int


def use_sparse_experts(model: ir.Model, experts: ExpertSpec) -> None:
    """Replace the dense experts."""
    raise NotImplementedError
