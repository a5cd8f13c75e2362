"""What every back end must do, checked against transformers."""

import dataclasses

import numpy as np
import pytest
from scipy.special import log_softmax

from tests import stand_in
from tests.devices import (
    CHUNK,
    CONTEXT,
    backend_for,
    card,
    decode_logprobs,
    feed,
    open_device,
    tiny_spec,
)
from tests.families import (
    TOLERANCE,
    VOCAB,
    load_oracle,
    oracle_logprobs,
    random_tokens,
)
from vllm_qaic.backends.protocol import Run, Transfer
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph.shape import Shape
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row


@pytest.fixture(scope="module", params=["sim", "reference", "card-1.22.0", "card-1.21.6"])
def backend(request, tmp_path_factory):
    name, _, version = request.param.partition("-")
    if name != "card":
        yield name
        return
    sdk = stand_in.install(tmp_path_factory.mktemp("sdk"), version)
    with sdk.activate():
        yield card(sdk)


@pytest.fixture(scope="module")
def device(backend, tiny, store):
    device = open_device(tiny("llama"), store, backend=backend)
    yield device
    device.close()


@pytest.fixture(scope="module")
def oracle(tiny):
    return load_oracle(tiny("llama"))


def assert_matches(device, oracle, slot, tokens, prompt_length):
    expected = oracle_logprobs(oracle, tokens)[prompt_length - 1 :]
    actual = decode_logprobs(device, slot, tokens, prompt_length)
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("length", [1, 2, CHUNK - 1, CHUNK, CHUNK + 1, CONTEXT - 1, CONTEXT])
def test_prompt_lengths_at_the_boundaries(device, oracle, length):
    assert_matches(device, oracle, 1, random_tokens(min(length + 3, CONTEXT)), length)


def test_random_mixed_steps_keep_slots_apart(device, oracle):
    rng = np.random.default_rng(0)
    texts = [random_tokens(CONTEXT, seed) for seed in range(device.spec.slots)]
    expected = [oracle_logprobs(oracle, text) for text in texts]
    done = [0] * len(texts)
    for _ in range(60):
        pieces = []
        for slot in rng.permutation(len(texts))[: rng.integers(1, len(texts) + 1)].tolist():
            start = done[slot] % CONTEXT
            done[slot] = min(CONTEXT, start + rng.choice([1, 1, 1, 5, CHUNK + 2]))
            pieces.append((slot, start, texts[slot][start : done[slot]]))
        wanted = [expected[slot][done[slot] - 1] for slot, _, _ in pieces]
        np.testing.assert_allclose(feed(device, pieces), wanted, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("mxint8_kv", [False, True])
def test_a_slice_of_a_slot_moves_to_another(backend, tiny, store, mxint8_kv, oracle):
    spec, tokens = tiny_spec(mxint8_kv=mxint8_kv), random_tokens(30)
    if not backend_for(backend, spec).info().can_transfer:
        pytest.skip("This SDK has no slices.")
    device = open_device(tiny("llama"), store, spec, backend)
    feed(device, [(0, 0, tokens[:25]), (3, 0, tokens[:7]), (3, 7, [9] * 20)])
    in_place = feed(device, [(0, 25, tokens[25:])])
    held = {
        name: np.zeros((shape[1], 18, shape[3]), dtype)
        for name, (_, shape, dtype, _) in device.signature.states.items()
    }
    assert device.run([Transfer(0, 7, held, False), Transfer(3, 7, held, True)]) == []
    # A card hands its cache over as fp16.
    np.testing.assert_allclose(feed(device, [(3, 25, tokens[25:])]), in_place, atol=0.01)
    if not mxint8_kv:
        np.testing.assert_allclose(in_place[0], oracle_logprobs(oracle, tokens)[-1], atol=TOLERANCE)
    with pytest.raises(DeviceError, match="does not fit"):
        device.run([Transfer(0, CONTEXT - 17, held, True)])
    device.close()


@pytest.mark.parametrize("source", [0, 1])
def test_transfers_between_runs_keep_their_order(backend, device, oracle, source):
    if not backend_for(backend, device.spec).info().can_transfer:
        pytest.skip("This SDK has no slices.")
    texts = [random_tokens(9, seed) for seed in (3, 4)]
    feed(device, [(0, 0, [9] * 8), (1, 0, texts[1][:8]), (2, 0, [9] * 8)])
    held = {
        name: np.zeros((shape[1], 8, shape[3]), dtype)
        for name, (_, shape, dtype, _) in device.signature.states.items()
    }
    # Slot 0 is copied just after its run, and slot 1 has nothing to wait for.
    first, _ = pack_rows([Row(0, 0, texts[0][:8], True)], device.spec)
    second, _ = pack_rows([Row(2, 8, texts[source][8:], True)], device.spec)
    copies = [Transfer(source, 0, held, False), Transfer(2, 0, held, True)]
    actual = log_softmax(device.run([*first, *copies, *second])[1][0])
    # A card's fp16 copy costs about 0.01.
    np.testing.assert_allclose(actual, oracle_logprobs(oracle, texts[source])[-1], atol=0.05)


def decode_run(positions=(0, -1, -1, -1), slots=(0, 1, 2, 3), token=5):
    column = np.array(positions)[:, None]
    return Run(np.full_like(column, token), column, np.array(slots)[:, None], Shape(*column.shape))


def prefill_run(positions):
    row = np.array([[*positions, *[-1] * (CHUNK - len(positions))]])
    return Run(np.ones_like(row), row, np.array([[0]]), Shape(1, CHUNK))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (decode_run((0, 0), (0, 1)), "No compiled shape"),
        (dataclasses.replace(decode_run(), input_ids=np.ones((4, 1), np.int32)), "int64"),
        (decode_run((CONTEXT, -1, -1, -1)), "past the context"),
        (decode_run(slots=(4, 1, 2, 3)), "distinct slots"),
        (decode_run((0, 0, -1, -1), (1, 1, 2, 3)), "distinct slots"),
        (decode_run(token=VOCAB), "vocabulary"),
        (prefill_run([-1, 0, 1]), "padded"),
        (prefill_run([0, 2]), "count up"),
    ],
)
def test_runs_outside_the_contract_are_refused(device, run, message):
    with pytest.raises(DeviceError, match=message):
        device.run([run])
    assert device.run([decode_run()])[0].shape == (1, VOCAB)


def test_a_closed_device_is_unhealthy(backend, tiny, store):
    device = open_device(tiny("llama"), store, backend=backend)
    device.check_health()
    device.close()
    device.close()
    with pytest.raises(DeviceError, match="closed"):
        device.run([decode_run()])
