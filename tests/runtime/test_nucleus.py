"""The device's sampler with no top-k, beside the distribution that transformers' warpers give."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from scipy.stats import chisquare, poisson
from transformers import MinPLogitsWarper, TopPLogitsWarper
from vllm import EngineArgs, SamplingParams

from tests.devices import SLOTS, card, config_of, open_device, tiny_spec
from tests.engines import TINY_ENGINE
from tests.families import VOCAB
from vllm_qaic.backends.session import open_session
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.inputs import NUCLEUS_DRAWS, RANDOM_INTEGER_LIMIT
from vllm_qaic.graph.ops.functions import add_functions
from vllm_qaic.graph.ops.nucleus import SMALLEST_TOP_P, draw_from_nucleus
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.runtime.sampling import SamplingState
from vllm_qaic.runtime.sampling.on_device import device_inputs, suits_device

SAMPLER = DeviceSampler(VOCAB, 8, without_top_k=True)


def draws(logits, integers, temperature=1.0, min_p=0.0, top_p=1.0):
    """Run only those nodes, on one row of logits, with each row of random integers."""
    given = [np.float32(x).reshape(1, 1, -1) for x in (logits, temperature, min_p, top_p)]
    given = [array.repeat(len(integers), 0) for array in given] + [np.int32(integers)[:, None]]
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 17}, name="nucleus")
    model = ir.Model(graph, ir_version=8)
    scores, *others = (
        Editor(model, "test").add_input(f"in{at}", ir.DataType.from_numpy(a.dtype), a.shape)
        for at, a in enumerate(given)
    )
    graph.outputs.append(draw_from_nucleus(model, scores, len(logits), *others))
    session = open_session(ir.to_proto(model).SerializeToString(), None)
    return session.run(None, {f"in{at}": array for at, array in enumerate(given)})[0].ravel()


def random_integers(count):
    return 1 + np.random.default_rng(1).integers(2**24, size=(count, 2 * NUCLEUS_DRAWS))


@pytest.mark.parametrize(
    ("vocab", "temperature", "min_p", "top_p"),
    [(97, 1.0, 0, 0.9), (100, 0.7, 0, SMALLEST_TOP_P), (50, 2.0, 0.2, 0.8), (2, 1.0, 0, 1.0)],
)
def test_the_distribution_is_that_of_transformers(vocab, temperature, min_p, top_p):
    logits = 1.5 * np.random.default_rng(0).standard_normal(vocab)
    scores = MinPLogitsWarper(min_p)(None, torch.tensor(logits[None] / temperature))
    chances = TopPLogitsWarper(top_p)(None, scores)[0].softmax(-1).numpy()
    drawn = draws(logits, random_integers(40_000), temperature, min_p, top_p)
    counts = np.bincount(drawn, minlength=vocab)
    kept = chances > 0
    assert not counts[~kept].any()
    assert chisquare(counts[kept], len(drawn) * chances[kept]).pvalue > 1e-3


def test_the_nucleus_may_end_among_equal_logits():
    assert {*draws(np.zeros(20), random_integers(2000), top_p=0.72)} == {*range(15)}


@pytest.mark.parametrize(("integer", "token"), [(1, 3), (RANDOM_INTEGER_LIMIT, 7)])
def test_the_extreme_numbers_draw_no_masked_token(integer, token):
    logits = np.full(11, -65504)
    logits[[3, 7]] = 0
    assert draws(logits, np.full((1, 2 * NUCLEUS_DRAWS), integer)) == [token]


@pytest.mark.parametrize("settings", [dict(top_p=0.9), dict(top_k=4), dict(temperature=0)])
def test_a_row_that_has_overflowed_gets_no_token(settings):
    cases = [(bad, at) for bad in (np.inf, np.nan, -np.inf) for at in (0, 5, VOCAB - 1)]
    logits = np.zeros((len(cases), 1, VOCAB), np.float32)
    logits[..., 40] = 100
    for row, (bad, at) in enumerate(cases):
        logits[row, 0, at] = bad
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 17}, name="s"), ir_version=8)
    editor = Editor(model, "test")
    given = editor.add_input("given", ir.DataType.FLOAT, logits.shape)
    model.graph.outputs.append(given)
    SAMPLER.apply(model)
    add_functions(model)
    session = open_session(ir.to_proto(model).SerializeToString(), None)
    state = SamplingState(SamplingParams(**settings), [0])
    own = device_inputs(state, SAMPLER, np.random.default_rng(0), None)
    feeds = {given.name: logits, names.HOST_LOGITS: np.zeros(1, np.int64)}
    for spec in SAMPLER.inputs():
        feeds[spec.name] = spec.filled(len(cases), 1)
        feeds[spec.name][:] = own.get(spec.name, spec.fill)
    (tokens,) = session.run([names.NEXT_TOKENS], feeds)
    assert list(tokens.ravel()) == [40 if bad == -np.inf else -1 for bad, _ in cases]


def test_the_host_keeps_a_top_p_that_could_need_more_draws():
    assert poisson(-np.log(SMALLEST_TOP_P)).sf(NUCLEUS_DRAWS - 1) < 2**-24
    cases = [{}, dict(top_p=SMALLEST_TOP_P), dict(top_p=0.6), dict(top_k=9)]
    states = [SamplingState(SamplingParams(**case), [0]) for case in cases]
    assert [suits_device(state, SAMPLER) for state in states] == [True, True, False, False]


@pytest.mark.parametrize("name", ["sim", "fp16", "card"])
def test_a_program_draws_the_same_beside_a_greedy_row(tiny, store, exact_sdk, name):
    fp16 = config_of(backend="reference", reference_fp16=True)
    backend = dict(sim="sim", fp16=fp16, card=card(exact_sdk))[name]
    spec = tiny_spec(passes=[SAMPLER])
    device = open_device(tiny("llama"), store, spec, backend)
    settings = dict(temperature=2.0, top_p=0.75)
    state = SamplingState(SamplingParams(**settings), [0])
    random = np.random.default_rng(0)
    for position in range(8):
        extras = [device_inputs(state, SAMPLER, random, None) for _ in range(SLOTS - 1)] + [{}]
        rows = [Row(slot, position, [slot], True, extras=own) for slot, own in enumerate(extras)]
        device.submit(pack_rows(rows, spec)[0])
        (result,) = device.collect(1)
        expected = [
            draws(logits, [own["random_integers"]], **settings)[0] if own else logits.argmax()
            for logits, own in zip(result.logits, extras, strict=True)
        ]
        assert list(result.tokens) == expected


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "needs aic_include_sampler"),
        (dict(aic_include_sampler=True, node_precision_info=False), "need float32"),
    ],
)
def test_it_is_refused_where_it_cannot_work(tiny, keys, words):
    keys = {"override_qaic_config": keys | dict(sample_without_top_k=True)}
    with pytest.raises(ConfigError, match=words):
        EngineArgs(tiny("llama"), **TINY_ENGINE, additional_config=keys).create_engine_config()
