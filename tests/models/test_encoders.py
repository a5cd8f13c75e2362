"""The one check that every family of pooling models passes."""

import numpy as np
import pytest
import torch

from tests import stand_in
from tests.devices import backend_for, build_of, card, checkpoint_of
from tests.families import POOLING_FAMILIES, TOLERANCE, load_oracle, random_tokens
from vllm_qaic.features.pooling.batches import Text, group
from vllm_qaic.graph.passes.pooling import Pool
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import EncoderSpec
from vllm_qaic.models.pooling_types import POOLING_TYPES

SHAPES = (Shape(1, 8), Shape(4, 8), Shape(1, 40), Shape(2, 40))
POOLS = {
    None: lambda states: states,
    "CLS": lambda states: states[0],
    "LAST": lambda states: states[-1],
    "MEAN": lambda states: states.mean(0),
    "WEIGHTED_MEAN": lambda states: np.average(states, 0, range(1, len(states) + 1)),
    "MAX": lambda states: states.amax(0),
}


def pooled(task, method):
    return EncoderSpec(task, SHAPES).with_passes(method and Pool(method))


def check(model, spec, choice, store):
    oracle, backend = load_oracle(model, spec.task), backend_for(choice, spec)
    program = build_of(checkpoint_of(model), spec, store).program(backend)
    encoder = backend.load_encoder(program.folder, spec)
    texts = [Text(random_tokens(n), slice(3, None)) for n in (1, 40, 8, 9, 2, 39, 7, 5)]
    pooling = (pool := spec.find(Pool)) and pool.method
    groups = list(group(texts, spec))
    assert sorted(index for indices, _ in groups for index in indices) == list(range(len(texts)))
    for (indices, _), output in zip(groups, encoder.run([b for _, b in groups]), strict=True):
        for index, row in zip(indices, output, strict=False):
            ids = torch.tensor([texts[index].tokens])
            types = (torch.arange(ids.shape[1]) >= 3).long()[None]
            typed = getattr(oracle.config, "type_vocab_size", 0) > 1
            (first,) = oracle(ids, **dict(token_type_ids=types) if typed else {})[0].detach()
            expected = first if spec.task == "classify" else POOLS[pooling](first)
            np.testing.assert_allclose(row[: len(expected)], expected, atol=TOLERANCE, rtol=0)
    encoder.close()


def test_every_listed_architecture_has_a_family():
    assert {family.model_type for family in POOLING_FAMILIES.values()} == POOLING_TYPES


@pytest.mark.parametrize(("task", "pooling"), [("embed", "MEAN"), ("classify", "LAST")])
@pytest.mark.parametrize("family", POOLING_FAMILIES)
def test_family_matches_transformers(family, task, pooling, tiny, store):
    for backend in ("sim", "reference"):
        check(tiny(family, task), pooled(task, pooling), backend, store)


@pytest.mark.parametrize("pooling", POOLS)
def test_each_way_to_pool(pooling, tiny, store):
    check(tiny("bert", "embed"), pooled("embed", pooling), "sim", store)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert"])
def test_tokens_that_are_not_attended_to_get_their_vectors(family, tiny, store):
    model, spec = tiny(family, "embed"), EncoderSpec("embed", SHAPES)
    backend, text = backend_for("sim", spec), Text(random_tokens(7), unattended=2)
    program = build_of(checkpoint_of(model), spec, store).program(backend)
    encoder = backend.load_encoder(program.folder, spec)
    (output,) = encoder.run([batch for _, batch in group([text], spec)])
    encoder.close()
    mask = torch.tensor([[1] * 5 + [0] * 2])
    expected = load_oracle(model, "embed")(torch.tensor([text.tokens]), attention_mask=mask)[0]
    np.testing.assert_allclose(output[:, :7], expected.detach(), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(("version", "task"), [("1.22.0", "classify"), ("1.21.6", "embed")])
def test_on_the_stand_in_card(version, task, tiny, store, tmp_path):
    sdk = stand_in.install(tmp_path, version)
    with sdk.activate():
        check(tiny("bert", task), EncoderSpec(task, SHAPES), card(sdk), store)
