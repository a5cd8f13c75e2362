"""Programs with rings against transformers, and the planner's rule for them."""

import dataclasses

import numpy as np
import pytest
from transformers import Gemma3TextConfig

from tests.devices import (
    build,
    card,
    decode_logprobs,
    feed,
    open_device,
    spec_of,
    tiny_spec,
)
from tests.families import TOLERANCE, load_oracle, oracle_logprobs, random_tokens, tiny_config
from tests.plans import ROOMY, planned
from vllm_qaic.errors import DeviceError, UnsupportedError
from vllm_qaic.features.kv_transfer.layout import EntryLayout
from vllm_qaic.graph.passes.blocked_attention import BlockedAttention
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.signature import KEY, Indexing, Signature, Tensor, ring_name
from vllm_qaic.models.measure import measure

WINDOW = 20
# With this chunk, a ring of 32 has no room to spare.
CHUNK = 13
CONTEXT = 100
RINGS = Rings(WINDOW, 32, 2)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE, rtol=0)


def plan(config, context, chunk=CHUNK, total=2**40, **settings):
    device = dataclasses.replace(ROOMY, chip_memory=total)
    program = planned(measure(config), device, context, 1, prefill_seq_len=chunk, **settings)
    return program.spec, program.memory


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((family, "reference") for family in ("gemma3", "mistral", "qwen2", "gpt-oss")),
        *((family, name) for family in ("gemma3", "mistral") for name in ("sim", "card")),
    ],
)
def test_rings_match_transformers_at_every_edge(family, backend, tiny, store, sdk):
    sdk.configure(exact_state=True)
    oracle = load_oracle(tiny(family))
    spec, memory = plan(oracle.config, CONTEXT)
    spec = tiny_spec(CONTEXT, chunk=CHUNK, passes=[spec.find(Rings)])
    device = open_device(tiny(family), store, spec, card(sdk) if backend == "card" else backend)
    assert device.transfer_fault is None
    assert {s.shape[2] for s in device.signature.states_with(Indexing.RING).values()} == {32}
    held = sum(np.prod(state.shape[1:]) for state in device.signature.states.values())
    assert backend == "sim" or 2 * held == memory.kv(CONTEXT, 1)

    tokens = random_tokens(CONTEXT)
    expected = oracle_logprobs(oracle, tokens)
    # Each is shorter than what the slot held before.
    for prompt, stop in ((70, CONTEXT), (33, 36), (31, 34), (19, 22), (2, 4)):
        assert_close(decode_logprobs(device, 2, tokens[:stop], prompt), expected[prompt - 1 : stop])

    # The longest draft is rejected, again and again, beside a row that has not wrapped around.
    feed(device, [(1, 0, tokens[:28])])
    for at in range(28, 36):
        feed(device, [(1, at, [tokens[at], *random_tokens(CHUNK - 1, at)])])
        rows = [(1, at, tokens[at : at + 1]), (2, at - 24, tokens[at - 24 : at - 23])]
        assert_close(feed(device, rows), expected[[at, at - 24]])
    device.close()


@pytest.mark.parametrize("blocks", [None, BlockedAttention(4, 11)])
def test_contexts_shorter_and_longer_than_the_ring(blocks, tiny, store):
    shapes = tuple(Shape(1, length, 1, n + length) for length in (CHUNK, 1) for n in (11, 87))
    spec = spec_of(CONTEXT, 1, shapes, [RINGS, blocks])
    device = open_device(tiny("gemma3"), store, spec, "reference")
    tokens = random_tokens(80)
    expected = oracle_logprobs(load_oracle(tiny("gemma3")), tokens)
    for prompt, stop in ((5, 40), (75, 80)):
        assert_close(decode_logprobs(device, 0, tokens[:stop], prompt), expected[prompt - 1 : stop])


def test_rings_that_do_not_suit_the_graph_or_the_chunk_are_errors(tiny, store):
    with pytest.raises(UnsupportedError, match="layer_types"):
        build(tiny("gemma3"), store, tiny_spec(passes=[Rings(WINDOW, 32, 3)]))
    device = open_device(tiny("gemma3"), store, tiny_spec(chunk=CHUNK + 1, passes=[RINGS]))
    with pytest.raises(DeviceError, match="overwrite its window"):
        feed(device, [(0, 0, random_tokens(CHUNK + 1))])


def test_the_planner_picks_rings_only_where_they_are_shorter():
    config = tiny_config("gemma3")
    assert plan(config, 33)[0].find(Rings) == RINGS
    assert plan(config, 32)[0].find(Rings) is None
    assert plan(tiny_config("llama", sliding_window=8), 64)[0].find(Rings) is None
    spec, memory = plan(config, 64, paged_kv=True)
    assert spec.find(Rings) is None
    assert memory.kv(64, 1) == 2 * memory.kv(32, 1)
    assert plan(tiny_config("mistral"), 64)[1].largest_context(4) > 2**40


def test_gemma_3_27b_takes_a_fifth_of_the_memory():
    sizes = dict(num_hidden_layers=62, num_attention_heads=32, num_key_value_heads=16)
    config = Gemma3TextConfig(**sizes, head_dim=128, sliding_window=1024)
    _, memory = plan(config, 2**15, chunk=128, total=2**35)
    assert memory.kv(2**15, 1) == 2 * 16 * 128 * 2 * (10 * 2**15 + 52 * 1152) < 3.3 * 2**30
    for slots in (2, 100):
        longest = memory.largest_context(slots)
        assert memory.fits(longest, slots) and not memory.fits(longest + 128, slots)


def test_an_entry_of_a_window_does_not_fit_a_full_length_cache():
    def layout(name, length):
        return EntryLayout(Signature.read((), {name: Tensor((1, 1, length, 1), np.dtype(int))}))

    ring = ring_name(KEY, 0, WINDOW)
    every_position = {"past_key.0": np.arange(40).reshape(1, 40, 1)}
    entry = layout(ring, 32).to_entry(layout(ring, 32).to_state(every_position, 40), 40)
    assert entry["past_key.0"].ravel().tolist() == list(range(21, 40))
    assert layout("past_key.0", 64).to_state(entry, 40) is None
    assert layout(ring, 32).to_state(every_position, 41) is None
