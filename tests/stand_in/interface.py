"""A program's inputs and outputs, and the rules for their shapes."""

from .compiler_inputs import RETAINED, read_custom_io, require
from .folding import Known

IO_DTYPES = ("float32", "float16", "int64", "int32", "int8", "bool")


def describe(graph, read, specializations, flags, folder):
    """Each output and each input in `read`, with its shape in each specialisation.

    Also gives what is known of every tensor in the first specialisation.
    """
    declared = [value for value in graph.inputs if value.name not in graph.initializers]
    inputs = {value.name: value for value in declared if value.name in read}
    outputs = {value.name: value for value in graph.outputs}
    dtypes = {value.name: value.dtype.numpy().name for value in (*declared, *graph.outputs)}
    floats = {name for name, dtype in dtypes.items() if dtype.startswith("float")}
    precisions = read_custom_io(flags.get("custom-IO-list-file"), floats)
    fixed = [
        {name: Known(dtypes[name], _fix(value, symbols)) for name, value in inputs.items()}
        for symbols in specializations
    ]
    distinct = (len({known[name].shape for known in fixed}) for name in inputs)
    # The SDK's words.
    require(len(fixed) in (1, *distinct), "No input that uniquely identifies specialization")
    folded = [folder.fold(known) for known in fixed]

    tensors = []
    for name in inputs | outputs:
        require(dtypes[name] in IO_DTYPES, f"{name} has the unsupported type {dtypes[name]}")
        state = name.removesuffix(RETAINED)
        retained = "retained-state" in flags and state + RETAINED in outputs
        if retained:
            require(state in inputs, f"{name} has no input {state}")
            require(dtypes[name] == dtypes[state], f"{name} and {state} differ in type")
            sizes = {known[end].shape for known in folded for end in (name, state)}
            require(len(sizes) == 1, f"Retained state {state} has several shapes: {sorted(sizes)}")
        tensors.append(
            {
                "name": name,
                "input": name in inputs,
                "retained": retained,
                "dtype": dtypes[name],
                "precision": precisions.get(name),
                "shapes": [known[name].shape for known in folded],
            }
        )
    return tensors, folded[0]


def _fix(value, symbols):
    sizes = [None] if value.shape is None else value.shape
    sizes = tuple(symbols.get(s.value) if hasattr(s, "value") else s for s in sizes)
    reason = f"A specialization leaves a symbol of {value.name} {value.shape} undefined"
    require(None not in sizes, reason)
    return sizes
