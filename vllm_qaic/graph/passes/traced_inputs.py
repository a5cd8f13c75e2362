"""Declare the inputs for each token that the model itself takes."""

from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.errors import CompileError
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.inputs import TensorSpec, token_input
from vllm_qaic.graph.passes.base import Pass, Phase


@dataclass(frozen=True)
class TracedInputs(Pass):
    """A vision-language decoder or a draft head takes more than an id and a position a token."""

    # The name and the width of each.
    widths: tuple[tuple[str, int], ...]

    phase = Phase.INPUTS
    shown = None

    def inputs(self) -> tuple[TensorSpec, ...]:
        """Those inputs."""
        return tuple(token_input(name, width) for name, width in self.widths)

    def apply(self, model: ir.Model) -> None:
        """Check that the export has them."""
        editor = Editor(model, "traced")
        if missing := [name for name, _ in self.widths if not editor.has_input(name)]:
            raise CompileError(f"The model's graph lacks the input {missing[0]}.")
