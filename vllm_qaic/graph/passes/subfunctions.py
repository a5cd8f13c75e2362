"""Have a card's compiler get each layer as a call of a function."""

import logging
from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.passes.base import Pass, Phase

logger = logging.getLogger(f"vllm.{__name__}")


@dataclass(frozen=True)
class Subfunctions(Pass):
    """Equal layers are calls of one function, which the compiler builds only once.

    The card's back end folds the layers last of all, by `graph/folding.py`.
    """

    phase = Phase.WEIGHTS
    shown = None

    def apply(self, model: ir.Model) -> None:
        """Check that the export says which layer each node is of."""
        if not any(names.LAYER in node.metadata_props for node in model.graph):
            logger.warning("The model runs a layer more than once, so it gets no subfunctions.")
