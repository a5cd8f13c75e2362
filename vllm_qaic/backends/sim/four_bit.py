"""Put 4-bit weights in the form for which onnxruntime has fast kernels."""

import numpy as np

from vllm_qaic.graph.editor import Editor, inputs_of
from vllm_qaic.graph.passes.four_bit import FOUR_BIT_MATMUL
from vllm_qaic.graph.stored_weights import pack_nibbles, unpack_nibbles
from vllm_qaic.graph.weight_file import WeightFile, read_weight, row_pieces


def sort_groups(editor: Editor, file: WeightFile) -> None:
    """Reorder the activations in place of `g_idx`, with which each run would unpack the weight."""
    for node in editor.nodes(FOUR_BIT_MATMUL):
        states, codes, _, _, *groups = inputs_of(node)
        if not groups:
            continue
        order = np.argsort(read_weight(groups[0]), kind="stable")
        stored = read_weight(codes)
        rows = stored.reshape(len(stored), -1)
        pieces = (pack_nibbles(unpack_nibbles(rows[at])[:, order]) for at in row_pieces(rows.shape))
        in_order = file.add(f"{node.name}.sorted", np.uint8, stored.shape, pieces)
        # Gather would copy one element at a time.
        places = editor.op("Expand", editor.constant(order), editor.op("Shape", states))
        node.replace_input_with(0, editor.op("GatherElements", states, places, axis=-1))
        node.replace_input_with(1, editor.initializer(in_order))
        node.resize_inputs(4)
