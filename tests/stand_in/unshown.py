"""Refuse the patterns that no card has shown, and that some evidence speaks against.

The messages are the stand-in's own. docs/assumptions.md gives the evidence for each rule.
"""

from collections import defaultdict

from .compiler_inputs import require

# These pass on a projection's result, between a bank of experts and its activation.
_BETWEEN = ("Add", "Cast", "GatherND", "If", "Mul", "Reshape", "Transpose")
_ALL_AT_ONCE = {"comp_ctx_lengths", "num_logits_to_keep", "specialization_tag"}


def node_faults(node, inputs):
    """What is wrong with one node's spelling, given what is known of its inputs."""
    if node.op == "Shape" and node.attributes:
        yield "start and end are ignored"
    if node.op == "Constant" and not node.attributes.keys() <= {"value", "value_ints"}:
        yield "only `value` is read"
    if node.op == "Reshape" and node.get("allowzero"):
        yield "allowzero is not supported"
    if node.op == "Slice" and not any(inputs[3:4]):
        yield "the axes must be given"
    if node.op == "Expand" and inputs[1].shape[0] < inputs[0].rank:
        yield "the shape has a lower rank than the data"
    if node.op == "MatMul" and inputs[1].rank not in (2, inputs[0].rank):
        yield f"ranks {inputs[0].rank} and {inputs[1].rank} are not supported"


def check_graph(graph, weights, known, float32, version):
    """`known` has each tensor of one specialisation. That leaves out the branch not taken."""
    nodes = list(graph.walk())
    readers = defaultdict(list)
    for node in nodes:
        for name in node.inputs:
            readers[name].append(node)
    require(
        not graph.reads >= _ALL_AT_ONCE,
        "Compute contexts, num_logits_to_keep and a tag are not supported together",
    )
    if any(node.function == "CastToUInt4" for node in nodes):
        require(version >= (1, 22, 8), "Unsupported operators: CastToUInt4")
    for node in nodes:
        if node.op == "Softmax" and getattr(known.get(node.outputs[0]), "rank", 0) == 4:
            data_readers = [reader for reader in readers[node.outputs[0]] if reader.op != "Shape"]
            require(len(data_readers) == 1, f"{node.name}: a Softmax of scores has two readers")
    _check_casts(nodes, weights, readers)
    _check_banks(nodes, weights, known)
    _check_float32_gates(nodes, float32)


def _check_casts(nodes, weights, readers):
    halves = {name for name, tensor in weights.items() if tensor.dtype.name == "FLOAT16"}
    matmuls = [node for node in nodes if node.op == "MatMul" and node.inputs[1] in halves]
    after = {reader.op for node in matmuls for reader in readers[node.outputs[0]]}
    require(len(matmuls) < 2 or after != {"Cast"}, "Every MatMul by an fp16 weight ends in a Cast")


def _check_banks(nodes, weights, known):
    banks = {name for name, tensor in weights.items() if len(tensor.shape) == 3}
    products = set()
    # A branch's nodes come after their If.
    for node in [*nodes, *nodes]:
        reads = {*node.inputs, *(name for b in node.branches.values() for name in b.outputs)}
        if node.op == "Gather" and node.inputs[0] in banks:
            banks.update(node.outputs)
        elif (node.op == "MatMul" and node.inputs[1] in banks) or (
            node.op in _BETWEEN and reads & products
        ):
            products.update(node.outputs)
        # With four axes, it is RoPE's on a group of heads.
        elif node.op == "Split" and getattr(known.get(node.inputs[0]), "rank", 0) != 4:
            require(not reads & products, f"{node.name}: gate and up must be two banks")


def _check_float32_gates(nodes, float32):
    """The vendor's list for Gemma 3 27B has the GELU beside the norms."""
    norms = [node for node in nodes if node.function == "CustomRMSNorm"]
    if norms and not any(float32.isdisjoint(node.origin) for node in norms):
        for node in nodes:
            is_narrow = node.op == "Tanh" and float32.isdisjoint(node.origin)
            require(not is_narrow, f"{node.name}: every norm is float32, and this GELU is not")


def head_groups(graph, weights):
    """The leading sizes of the matrices that make what is written to the state. 1 for no batch."""
    producers = {name: node for node in graph.walk() for name in node.outputs}
    writes = (node for node in graph.walk() if node.op == "ScatterND")
    groups = set()
    for write in (node for node in writes if node.function == "CtxScatterCB"):
        pending, seen, found = [write.inputs[2]], set(), set()
        while pending and not found:
            node = producers.get(name := pending.pop())
            if node and node.op == "MatMul":
                shape = weights[node.inputs[1]].shape if node.inputs[1] in weights else ()
                found.add(shape[0] if len(shape) == 3 else 1)
            elif node and node.op != "Shape" and name not in seen:
                seen.add(name)
                pending += reversed(node.inputs)
        groups |= found
    return groups or {1}
