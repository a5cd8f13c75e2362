"""A pass that makes another graph than before must have a new revision.

To record a new pass or revision: python -m tests.graph.test_revisions
"""

import hashlib
import json
import tempfile
from collections import Counter
from pathlib import Path

import onnx_ir as ir
import pytest

from tests.checkpoints.edits import edit_tensors
from tests.devices import CONTEXT, checkpoint_of, tiny_spec
from tests.families import VOCAB, make_checkpoint
from tests.models.quantisers import QUANTISERS
from tests.releases import needs_the_pinned_release
from vllm_qaic.features.refine.graph import Refine
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.base import Pass
from vllm_qaic.graph.passes.blocked_attention import BlockedAttention
from vllm_qaic.graph.passes.expert_lanes import ExpertLanes
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.float32 import Float32Residuals, Float32Routing
from vllm_qaic.graph.passes.four_bit import FourBitWeights
from vllm_qaic.graph.passes.grouped_attention import GroupedAttention
from vllm_qaic.graph.passes.hidden_states import HiddenStates
from vllm_qaic.graph.passes.kv_heads import KVCopies
from vllm_qaic.graph.passes.lengths import ContextLengths, SeveralLogits
from vllm_qaic.graph.passes.mixed_batches import MixedBatches
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.pooling import Pool
from vllm_qaic.graph.passes.prompt_embeds import PromptEmbeddings
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.graph.passes.traced_inputs import TracedInputs
from vllm_qaic.graph.passes.uncommitted_drafts import UncommittedDrafts
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec
from vllm_qaic.models.measure import measure
from vllm_qaic.program.build import Build
from vllm_qaic.program.known_passes import PASSES, pass_from_json
from vllm_qaic.store import Store

RECORD = Path(__file__).with_name("revisions.json")
# Each pass, with the tiny models that it is tried on.
CASES = {
    Adapters(2, 8, ("q_proj", "down_proj")): ["llama"],
    BlockedAttention(3, CONTEXT): ["llama", "gpt-oss", "deepseek-v3"],
    ContextLengths(): ["llama"],
    DeviceSampler(VOCAB, 8, guided=True, without_top_k=True): ["llama"],
    ExpertForms(2): ["mixtral", "gpt-oss"],
    ExpertLanes(3, 1, 16, 2): ["mixtral", "gpt-oss"],
    Float32Residuals(): ["gemma3"],
    Float32Routing(): ["biased"],
    FourBitWeights(): ["awq"],
    GroupedAttention(2): ["mixtral", "gpt-oss"],
    HiddenStates((1, 2), 128): ["llama"],
    KVCopies(2): ["llama"],
    MixedBatches(): ["llama"],
    Pages(9, 16, CONTEXT): ["llama"],
    Pool("MEAN"): ["bert"],
    PromptEmbeddings(64): ["llama"],
    Refine(): ["llama"],
    Rings(20, 48, 2): ["gemma3"],
    SeveralLogits(): ["llama"],
    UncommittedDrafts(): ["qwen3.5"],
}
# These record something of a program, and change no node.
WITHOUT_NODES = {Subfunctions, TracedInputs}


def checkpoint(name, tiny, folder):
    def shift(tensors):
        tensors.update({key: 7 + tensors[key] for key in tensors if key.endswith("router.bias")})

    if name == "awq":
        return QUANTISERS[name](folder)[0]
    if name == "biased":
        model = make_checkpoint(folder, "gpt-oss")
        edit_tensors(folder, shift)
        return model
    return tiny(name, "embed" if name == "bert" else "generate")


def source(value):
    """Where a node's input comes from, with no name that a trace has made up."""
    if value is None or value.producer():
        return value and (value.producer().op_type, value.index())
    tensor = value.const_value
    if tensor is None:
        return value.name
    is_index = tensor.dtype.is_integer() and tensor.size <= 16
    return str(tensor.dtype), tensor.numpy().tolist() if is_index else list(tensor.shape)


def described(model):
    bodies = (node for function in model.functions.values() for node in function.all_nodes())
    nodes = [
        (
            node.op_type,
            node.overload,
            [source(value) for value in node.inputs],
            {n: a.value for n, a in node.attributes.items() if a.type != ir.AttributeType.GRAPH},
            node.meta.get("float32"),
        )
        for node in (*model.graph.all_nodes(), *bodies)
    ]
    ends = [(v.name, v.dtype, v.shape) for v in (*model.graph.inputs, *model.graph.outputs)]
    return Counter(map(str, [*nodes, *ends]))


def digest(own, tiny, store, folder):
    """Of what the pass adds to and removes from each graph, so that the exporter may change."""
    changes = []
    for name in CASES[own]:
        found = checkpoint_of(checkpoint(name, tiny, folder / name))
        spec = EncoderSpec("embed", (Shape(1, 8),)) if name == "bert" else plain_spec()
        model = measure(found.config, spec.task)
        before, after = (
            described(Build(found, model, each, store, name).graph())
            for each in (spec, spec.with_passes(own))
        )
        assert before != after
        changes.append([sorted((after - before).items()), sorted((before - after).items())])
    return hashlib.sha256(json.dumps(changes).encode()).hexdigest()[:12]


def plain_spec():
    return ProgramSpec(CONTEXT, 4, tiny_spec().shapes[:2])


def test_every_pass_has_a_case():
    assert {*map(type, CASES), *WITHOUT_NODES} == {*Pass.__subclasses__()} == {*PASSES}


@pytest.mark.parametrize("own", CASES, ids=lambda own: type(own).__name__)
def test_a_revision_always_gives_the_same_graph(own, tiny, store, tmp_path):
    needs_the_pinned_release("the traced graphs follow torch and transformers")
    recorded = json.loads(RECORD.read_bytes())[f"{type(own).__name__} {own.revision}"]
    assert digest(own, tiny, store, tmp_path) == recorded, "Raise the pass's revision."


@pytest.mark.parametrize("own", [*CASES, Subfunctions(), TracedInputs(((names.IS_IMAGE, 1),))])
def test_a_pass_is_read_back_from_its_json(own):
    assert pass_from_json(json.loads(json.dumps(own.to_json()))) == own


def record(folder):
    def tiny(family, task):
        model = folder / family
        return str(model) if model.exists() else make_checkpoint(model, family, task=task)

    digests = json.loads(RECORD.read_bytes())
    for own in CASES:
        if (key := f"{type(own).__name__} {own.revision}") not in digests:
            digests[key] = digest(own, tiny, Store(folder / "store"), folder / "own")
    RECORD.write_text(json.dumps(digests, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
