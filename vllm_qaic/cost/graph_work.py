"""Count what one run of a graph reads, computes and sends, whatever model it is from."""

import enum
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from vllm_qaic.cost.lane_work import Bank, LaneWork
from vllm_qaic.cost.placement import follow, skipping_nodes
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import shape_at, states_of
from vllm_qaic.graph.signature import Indexing, retained_output
from vllm_qaic.graph.static_shapes import Static, infer

# These change no element, and a compiler folds them into their neighbours.
_VIEWS = frozenset(
    {"Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
)
_PACKED_MATMUL = "MatMulNBits"
_EXCHANGE = ("exchanges", "exchanged_elements")
_GATHERS = ("Gather", "GatherND")
# In a graph with no state, these are taken to be fused into their neighbours.
_FUSED = frozenset({"Add", "Cast", "Concat", "Div", "Mul", "Neg", "Slice", "Split", "Sub", "Where"})


class GraphWork(NamedTuple):
    """One run at one specialisation. Sizes are in elements, unless their name says otherwise."""

    # Read from the card's DRAM. MXFP6 applies to the first, and MXINT8 to the KV cache.
    matmul_weights: int = 0
    other_weights: int = 0
    kv: int = 0
    other_state: int = 0
    multiply_adds: int = 0
    matmuls: int = 0
    # The results of all other operators on floats.
    vector_elements: int = 0
    # The distinct inputs of matmuls with weights. Each chip has a part of one, and needs it whole.
    exchanges: int = 0
    exchanged_elements: int = 0
    host_bytes: int = 0
    # How many chips can share the KV cache, which is divided by head.
    kv_heads: int = 0
    # Read whole in every run, however full they are.
    rings: int = 0
    # The matrices of LoRA adapters.
    adapters: int = 0
    # Weights that a checkpoint has packed, and their bytes with their scales.
    packed_weights: int = 0
    packed_bytes: int = 0
    # The part of `matmul_weights` that is gathered from banks of experts.
    gathered_weights: int = 0
    lanes: LaneWork = LaneWork()
    # With no state, in place of `vector_elements`: the results that are made beside the matmuls.
    overlapped_elements: int = 0


class _Home(enum.Enum):
    """Where a tensor lies, by the field of GraphWork that reading it adds to."""

    WEIGHTS = "other_weights"
    PACKED = "packed_weights"
    KV = "kv"
    RING = "rings"
    ADAPTER = "adapters"
    STATE = "other_state"
    ON_CHIP = ""


_HOMES = {Indexing.POSITION: _Home.KV, Indexing.RING: _Home.RING, Indexing.ADAPTER: _Home.ADAPTER}


class _Tensor(NamedTuple):
    """A value of the graph at one specialisation."""

    static: Static
    home: _Home = _Home.ON_CHIP
    # How many times an Expand has repeated its elements. A chip makes such copies for itself.
    copies: int = 1
    # The axis that is dealt to the chips, if any. See `placement.py`.
    dealt: int | None = None
    # For weights: whether a Gather has picked them.
    is_picked: bool = False


_Tensors = tuple[_Tensor | None, ...]
# By a field of GraphWork or of LaneWork, or by one of its banks.
_Counts = Counter[Any]


class WorkCounter:
    """Walks a graph, and the bodies of the functions that it calls, at any specialisation."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._states = states_of(model.graph)
        self._constants = {
            value: _Tensor(
                Static.of(value.const_value),
                _Home.WEIGHTS
                if isinstance(value.const_value, ir.ExternalTensor)
                else _Home.ON_CHIP,
            )
            for value in model.graph.initializers.values()
            if value.const_value is not None
        }
        # Layers repeat, so each distinct operator is worked out once for given inputs.
        self._kinds: dict[ir.Node, str] = {}
        self._results: dict[tuple[object, ...], tuple[list[_Tensor], _Counts]] = {}
        self._skipping = skipping_nodes(model.graph.all_nodes())
        # The share of its experts that a token chooses, by the latest TopK.
        self._load = 1.0

    def count(self, symbols: Mapping[str, int]) -> GraphWork:
        """The work of a run in which the graph's symbolic dimensions have these sizes."""
        graph = self._model.graph
        tensors = self._inputs(symbols)
        counts = self._walk(graph, tensors)
        counts.pop("overlapped_elements" if self._states else "vector_elements", 0)
        retained = {*self._states, *map(retained_output, self._states)}
        for value in (*graph.inputs, *graph.outputs):
            static = tensors[value].static
            if value.name not in retained:
                counts["host_bytes"] += static.size * int(static.dtype.itemsize)
        heads = (
            t.static.shape[1]
            for t in map(tensors.__getitem__, graph.inputs)
            if t.home in (_Home.KV, _Home.RING)
        )
        banks = tuple((key, counts.pop(key)) for key in list(counts) if isinstance(key, Bank))
        lanes = LaneWork(banks, *(counts.pop(name, 0) for name in LaneWork._fields[1:]))
        return GraphWork(**counts, lanes=lanes, kv_heads=min(heads, default=0))

    def output_shape(self, symbols: Mapping[str, int]) -> tuple[int, ...]:
        """The shape of the graph's first output, where its dimensions have these sizes."""
        graph = self._model.graph
        tensors = self._inputs(symbols)
        self._walk(graph, tensors)
        return tensors[graph.outputs[0]].static.shape

    def _inputs(self, symbols: Mapping[str, int]) -> dict[ir.Value, _Tensor]:
        return self._constants | {v: self._input(v, symbols) for v in self._model.graph.inputs}

    def _input(self, value: ir.Value, symbols: Mapping[str, int]) -> _Tensor:
        shape = shape_at(value, symbols)
        assert value.dtype is not None
        if kind := self._states.get(str(value.name)):
            home = _HOMES.get(kind.indexing, _Home.STATE)
            return _Tensor(Static(shape, value.dtype), home)
        return _Tensor(Static(shape, value.dtype))

    def _walk(self, nodes: Iterable[ir.Node], tensors: dict[ir.Value, _Tensor]) -> _Counts:
        counts: _Counts = Counter()
        sent: set[ir.Value | None] = set()
        exchanged: dict[ir.Value | None, int] = {}
        for node in nodes:
            inputs = tuple(None if value is None else tensors[value] for value in node.inputs)
            if node.op_type == "If":
                branch = _chosen_branch(node, inputs[0])
                counts.update(self._walk(branch, tensors))
                tensors.update(zip(node.outputs, [tensors[v] for v in branch.outputs], strict=True))
                continue
            key = (self._kind(node), inputs, node in self._skipping and self._load)
            if key not in self._results:
                self._results[key] = self._visit(node, inputs)
            outputs, own = self._results[key]
            tensors.update(zip(node.outputs, outputs, strict=False))
            counts.update(own)
            if node.op_type == "TopK" and inputs[0]:
                self._load = outputs[0].static.size / inputs[0].static.size
            if node.op_type == names.EXPERTS:
                # Gate and up read the same rows, which cross between the chips once.
                counts.subtract({name: own[name] for name in _EXCHANGE if node.inputs[0] in sent})
                sent.add(node.inputs[0])
            has_weights = own["matmul_weights"] or own["packed_weights"]
            # Rows that a batched MatMul has made lie where the next one needs them.
            stays = outputs[0].dealt is not None and any(t and t.dealt is not None for t in inputs)
            if (
                node.op_type in ("MatMul", _PACKED_MATMUL)
                and has_weights
                and inputs[0]
                and not stays
            ):
                exchanged[node.inputs[0]] = inputs[0].static.size // inputs[0].copies
        counts.update(exchanges=len(exchanged), exchanged_elements=sum(exchanged.values()))
        return counts

    def _kind(self, node: ir.Node) -> str:
        """Equal for two nodes that give the same shapes and work for the same inputs."""
        if node not in self._kinds:
            attributes = map(ir.serde.serialize_attribute, _own_attributes(node))
            described = [attribute.SerializeToString() for attribute in attributes]
            self._kinds[node] = repr((node.op_identifier(), len(node.outputs), described))
        return self._kinds[node]

    def _visit(self, node: ir.Node, inputs: _Tensors) -> tuple[list[_Tensor], _Counts]:
        if node.op_type in (names.CAST_TO_UINT4, "DequantizeLinear"):
            return _count_unpacking(node, [tensor.static for tensor in inputs if tensor])
        if function := self._model.functions.get(node.op_identifier()):
            tensors = {v: t for v, t in zip(function.inputs, inputs, strict=False) if t}
            counts = self._walk(function, tensors)
            return [tensors[value] for value in function.outputs], counts
        if node.op_type == _PACKED_MATMUL:
            return _count_packed(node, [tensor.static for tensor in inputs if tensor])
        statics = infer(node, [tensor and tensor.static for tensor in inputs])
        given = [tensor for tensor in inputs if tensor]
        home, counts = _count(node.op_type, given, statics)
        dealt, placed = follow(node, [(t.static, t.dealt) for t in given], statics[0])
        counts.update(placed)
        if node in self._skipping:
            # A lane's rate includes them.
            counts["vector_elements"] = 0
        if node.op_type == "MatMul" and _is_batched(*given):
            dealt = 0
            if given[1].home is _Home.WEIGHTS:
                load = self._load if node in self._skipping else None
                lanes, rows, width = statics[0].shape
                counts[Bank(lanes, rows, given[0].static.shape[2], width, load)] = 1
                counts["gathered_weights"] = 0
        result = _Tensor(statics[0], home, dealt=dealt if home is _Home.ON_CHIP else None)
        if node.op_type in _VIEWS and statics[0].size:
            copies = given[0].copies * statics[0].size // given[0].static.size
            result = result._replace(copies=copies, is_picked=given[0].is_picked)
        elif node.op_type in _GATHERS and home is _Home.WEIGHTS:
            result = result._replace(is_picked=True)
        elif node.op_type == "GatherND" and node.attributes.get_int("batch_dims"):
            # Each lane picks from its own copy.
            result = result._replace(copies=given[0].copies)
        return [result._replace(static=static) for static in statics], counts


def _is_batched(rows: _Tensor, weights: _Tensor) -> bool:
    """Whether a MatMul has a matrix for each lane. A gathered one with a lone row is none."""
    shapes = rows.static.shape, weights.static.shape
    if weights.home not in (_Home.WEIGHTS, _Home.PACKED) or [*map(len, shapes)] != [3, 3]:
        return False
    return shapes[0][0] == shapes[1][0] and not (weights.is_picked and shapes[0][1] == 1)


def _chosen_branch(node: ir.Node, condition: _Tensor | None) -> ir.Graph:
    if condition is None or condition.static.elements is None:
        raise ValueError(f"the condition of If (node {node.name}) is not fixed")
    name = "then_branch" if all(condition.static.elements) else "else_branch"
    return node.attributes[name].as_graph()


def _own_attributes(node: ir.Node) -> list[ir.Attr]:
    return [attribute for attribute in node.attributes.values() if not attribute.is_ref()]


def _count_packed(node: ir.Node, inputs: list[Static]) -> tuple[list[_Tensor], _Counts]:
    rows, *stored = inputs
    width = node.attributes["N"].as_int()
    result = Static((*rows.shape[:-1], width), rows.dtype)
    # A card holds the scales in fp16.
    sizes = (s.size * (2 if s.dtype.is_floating_point() else int(s.dtype.itemsize)) for s in stored)
    return [_Tensor(result)], Counter(
        packed_weights=rows.shape[-1] * width,
        packed_bytes=sum(sizes),
        multiply_adds=rows.size * width,
        matmuls=1,
    )


def _count_unpacking(node: ir.Node, inputs: list[Static]) -> tuple[list[_Tensor], _Counts]:
    """A step from 4-bit experts to their MatMul, which is taken to read them in place."""
    if node.op_type == names.CAST_TO_UINT4:
        *outer, pairs = inputs[0].shape
        codes = Static((*outer, 2 * pairs), ir.DataType.UINT4)
        return [_Tensor(codes)], Counter(packed_bytes=inputs[0].size)
    weights = Static(inputs[0].shape, inputs[1].dtype)
    return [_Tensor(weights, _Home.PACKED)], Counter(packed_bytes=2 * inputs[1].size)


def _count(op_type: str, inputs: list[_Tensor], outputs: list[Static]) -> tuple[_Home, _Counts]:
    """Where a standard operator's results lie, and its work."""
    counts: _Counts = Counter()
    if op_type in ("Constant", "Shape"):
        return _Home.ON_CHIP, counts
    first = inputs[0]
    if op_type in _VIEWS or (op_type in _GATHERS and first.home is _Home.WEIGHTS):
        # A weight is read by the operator that uses it, and then only the rows that were picked.
        return first.home, counts
    if op_type in _GATHERS and first.home is not _Home.ON_CHIP:
        counts[first.home.value] = outputs[0].size
        return _Home.ON_CHIP, counts
    if op_type == "ScatterND" and first.home is not _Home.ON_CHIP:
        counts[first.home.value] = inputs[2].static.size
        return first.home, counts

    for index, tensor in enumerate(inputs):
        if op_type == "MatMul" and index == 1 and tensor.home is _Home.WEIGHTS:
            counts["matmul_weights"] += tensor.static.size
            counts["gathered_weights"] += tensor.static.size * tensor.is_picked
        elif tensor.home is not _Home.ON_CHIP:
            counts[tensor.home.value] += tensor.static.size
    if op_type == "MatMul":
        counts.update(matmuls=1, multiply_adds=outputs[0].size * first.static.shape[-1])
    else:
        floats = (output for output in outputs if output.dtype.is_floating_point())
        counts["vector_elements"] = sum(output.size for output in floats)
        counts["overlapped_elements"] = counts["vector_elements"] * (op_type not in _FUSED)
    return _Home.ON_CHIP, counts
