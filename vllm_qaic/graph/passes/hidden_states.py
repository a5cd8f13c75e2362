"""Give hidden states as an output, for a draft head to read."""

import json
from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of
from vllm_qaic.graph.passes.base import Pass, Phase

# In place of a layer's index: the states that the LM head gets.
FINAL = -1


@dataclass(frozen=True)
class HiddenStates(Pass):
    """The program also gives some layers' hidden states for each token, joined into one vector."""

    # Each is the index of the layer that the states enter. The last layer's result comes next.
    layers: tuple[int, ...]
    width: int

    phase = Phase.OUTPUTS
    shown = None

    def apply(self, model: ir.Model) -> None:
        """Add the output `hidden_states`, [batch, tokens, width]."""
        editor = Editor(model, "hidden")
        values = {value.name: value for node in model.graph for value in node.outputs}
        recorded = json.loads(model.metadata_props.get(names.LAYER_INPUTS, "[]"))
        found = {index: values.get(name) for index, name in enumerate(recorded)}
        (select,) = editor.nodes(names.SELECT_TOKENS)
        found[FINAL] = inputs_of(select)[0]
        parts = [found.get(layer) for layer in self.layers]
        if not all(part is not None and len(part.shape or ()) == 3 for part in parts):
            raise UnsupportedError("The model has no plain hidden states between its layers.")
        joined = editor.op("Concat", *parts, axis=2) if parts[1:] else editor.op("Identity", *parts)
        joined.name = names.HIDDEN_STATES
        joined.dtype = ir.DataType.FLOAT
        joined.shape = ir.Shape([names.BATCH_SIZE, names.SEQ_LEN, self.width])
        model.graph.outputs.append(joined)
        editor.finish()
