"""A Llama with continuous batching in QEfficient's style, and the files that its compile leaves.

It goes through torch's tracing exporter, as the vendor's does, and through none of the plugin.
"""

import io
import json
import subprocess
import warnings

import onnx
import torch
import yaml

INVALID = 2**31 - 1
_CACHE_DOMAIN, _NORM_DOMAIN = "com.qualcomm.cloud", "com.qti.aisw.onnx"
# From `slots` [rows, 1] and `places` [rows, 1, n], the (slot, head, place) of each vector.
_TRIPLES = """
    zero = Constant<value_ints = [0]>()
    one = Constant<value_ints = [1]>()
    two = Constant<value_ints = [2]>()
    last = Constant<value_ints = [3]>()
    cache_shape = Shape(cache)
    places_shape = Shape(places)
    rows = Gather(places_shape, zero)
    heads = Gather(cache_shape, one)
    count = Gather(places_shape, two)
    grid = Concat<axis = 0>(rows, heads, count, one)
    slot_axes = Constant<value_ints = [2, 3]>()
    head_axes = Constant<value_ints = [0, 2, 3]>()
    numbers = Range(zero, heads, one)
    slot = Unsqueeze(slots, slot_axes)
    head = Unsqueeze(numbers, head_axes)
    place = Unsqueeze(places, last)
    each_slot = Expand(slot, grid)
    each_head = Expand(head, grid)
    each_place = Expand(place, grid)
    triples = Concat<axis = 3>(each_slot, each_head, each_place)
"""
_FUNCTIONS = [
    f"""<domain: "{_CACHE_DOMAIN}", opset_import: ["" : 17]>
    CtxScatterCB (cache, slots, positions, new) => (written) {{
        middle = Constant<value_ints = [1]>()
        places = Unsqueeze(positions, middle)
        {_TRIPLES}
        written = ScatterND(cache, triples, new)
    }}""",
    f"""<domain: "{_CACHE_DOMAIN}", opset_import: ["" : 17]>
    CtxGatherCB (cache, slots, places) => (read) {{
        {_TRIPLES}
        read = GatherND(cache, triples)
    }}""",
    f"""<domain: "{_NORM_DOMAIN}", opset_import: ["" : 17]>
    CustomRMSNorm <epsilon> (x, gain) => (y) {{
        floor = Constant<value_float: float = @epsilon>()
        squares = Mul(x, x)
        mean = ReduceMean<axes = [-1]>(squares)
        padded = Add(mean, floor)
        root = Sqrt(padded)
        inverse = Reciprocal(root)
        unit = Mul(x, inverse)
        y = Mul(gain, unit)
    }}""",
]


class _Call(torch.autograd.Function):
    """A call of one of _FUNCTIONS. Tracing needs only a result of the right shape: `like`'s."""

    @staticmethod
    def forward(_, name, attributes, like, *inputs):
        return like.clone()

    @staticmethod
    def symbolic(graph, name, attributes, like, *inputs):
        unsized = like.type().with_sizes([None] * like.type().dim())
        return graph.op(name, *inputs, **attributes).setType(unsized)


def _norm(module, x):
    attributes = {"epsilon_f": module.variance_epsilon}
    return _Call.apply(f"{_NORM_DOMAIN}::CustomRMSNorm", attributes, x, x, module.weight)


def _write(cache, slots, positions, new):
    return _Call.apply(f"{_CACHE_DOMAIN}::CtxScatterCB", {}, cache, cache, slots, positions, new)


def _read(cache, slots, places, groups):
    """Each KV head is repeated for every query head that it serves."""
    like = cache[: slots.shape[0]]
    read = _Call.apply(f"{_CACHE_DOMAIN}::CtxGatherCB", {}, like, cache, slots, places)
    rows, heads, length, width = read.shape
    return read[:, :, None].expand(rows, heads, groups, length, width).flatten(1, 2)


def _rotate(x, cos, sin):
    # The exporter makes a floored division of Xor and integer arithmetic.
    half = torch.div(x.shape[-1], 2, rounding_mode="floor")
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


class _Llama(torch.nn.Module):
    """The weights of a transformers model, around a cache of fixed size."""

    def __init__(self, llama):
        super().__init__()
        self.body, self.head = llama.model, llama.lm_head
        positions = torch.arange(llama.config.max_position_embeddings)[None]
        self.cos, self.sin = (table[0] for table in self.body.rotary_emb(torch.ones(1), positions))

    def forward(self, tokens, positions, caches, slots):
        hidden, kept = self.body.embed_tokens(tokens), []
        for at, layer in enumerate(self.body.layers):
            x, pair = _norm(layer.input_layernorm, hidden), caches[2 * at : 2 * at + 2]
            attended, pair = self._attend(layer.self_attn, x, positions, pair, slots)
            hidden = hidden + attended
            hidden = hidden + layer.mlp(_norm(layer.post_attention_layernorm, hidden))
            kept += pair
        newest = positions.to(torch.int32).argmax(1, keepdim=True)
        rows = torch.arange(positions.shape[0]).view(-1, 1)
        return self.head(_norm(self.body.norm, hidden)[rows, newest]), *kept

    def _attend(self, attention, x, positions, pair, slots):
        query, key, value = (
            projection(x).view(*x.shape[:2], -1, attention.head_dim).transpose(1, 2)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        angles = self.cos[positions][:, None], self.sin[positions][:, None]
        targets = torch.where(positions < 0, INVALID, positions)
        pair = [
            _write(cache, slots, targets, new)
            for cache, new in zip(pair, (_rotate(key, *angles), value), strict=True)
        ]
        places = torch.arange(pair[0].shape[2])[None, None]
        unwritten = places > positions.max(1, keepdim=True).values[:, None]
        wanted = torch.where(unwritten, INVALID, places)
        keys, values = (_read(c, slots, wanted, attention.num_key_value_groups) for c in pair)
        scores = _rotate(query, *angles) @ keys.transpose(2, 3) * attention.scaling
        scores = torch.where((places > positions[..., None])[:, None], -torch.inf, scores)
        mixed = scores.softmax(-1) @ torch.where(unwritten[..., None], 0.0, values)
        return attention.o_proj(mixed.transpose(1, 2).flatten(2)), pair


def export(llama):
    config, file = llama.config, io.BytesIO()
    layers = range(config.num_hidden_layers)
    state = [f"past_{kind}.{at}" for at in layers for kind in ("key", "value")]
    caches = [torch.zeros(3, config.num_key_value_heads, 7, config.head_dim) for _ in state]
    tokens, slots = torch.zeros(2, 5, dtype=torch.int64), torch.arange(2)[:, None]
    axes = {name: {0: "batch_size", 1: "seq_len"} for name in ("input_ids", "position_ids")}
    axes |= {name: {0: "full_batch_size", 2: "ctx_len"} for name in state}
    axes |= {"batch_index": {0: "batch_size"}}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _Llama(llama).eval(),
            (tokens, tokens.clone(), caches, slots),
            file,
            input_names=list(axes),
            output_names=["logits", *(f"{name}_RetainedState" for name in state)],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    model.functions.extend(map(onnx.parser.parse_function, _FUNCTIONS))
    return model


def compile_program(sdk, model, folder, *flags, chunk, context, slots, chips=1):
    """Give `folder / "qpc"`. The compiler's inputs stay beside it."""

    def file(name, text):
        (folder / name).write_text(text)
        return folder / name

    def specialization(name, rows, length):
        sizes = dict(batch_size=rows, seq_len=length, ctx_len=context, full_batch_size=slots)
        return {"name": name, "symbols": {symbol: str(size) for symbol, size in sizes.items()}}

    onnx.save(model, folder / "model.onnx")
    entries = [specialization("Prefill", 1, chunk), specialization("Decode", slots, 1)]
    shapes = file("specializations.json", json.dumps({"specializations": entries}))
    names = [value.name for value in (*model.graph.input, *model.graph.output)]
    halves = [{"IOName": name, "Precision": "float16"} for name in names if "past_" in name]
    command = [sdk.root / "exec/qaic-compile", "-aic-hw", "-aic-hw-version=ai100"]
    command += [f"-m={folder}/model.onnx", "-retained-state", "-convert-to-fp16"]
    command += ["-aic-num-cores=16", "-mos=1", "-aic-enable-depth-first", *flags]
    if chips > 1:
        devices = [{"deviceId": chip, "numCores": 16} for chip in range(chips)]
        layout = {
            "connections": [{"devices": list(range(chips)), "type": "p2p"}],
            "partitions": [{"name": "Partition0", "devices": devices}],
        }
        partition = file(f"mdp_ts_{chips}.json", json.dumps(layout))
        command += [f"-mdp-load-partition-config={partition}"]
    command += [f"-network-specialization-config={shapes}"]
    command += [f"-custom-IO-list-file={file('custom_io.yaml', yaml.safe_dump(halves))}"]
    command += [f"-aic-binary-dir={folder}/qpc"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder / "qpc"
