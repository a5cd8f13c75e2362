"""The one check that every family of decoders passes, in CI and in the census."""

import numpy as np

from tests.devices import CHUNK, CONTEXT, decode_logprobs, feed
from tests.families import TOLERANCE, oracle_logprobs, random_tokens
from vllm_qaic.models.size import measure


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE, rtol=0)


def check_logits(device, oracle):
    # The oracle always gets a whole context, since LongRoPE goes by the length.
    first, second, beside = (random_tokens(CONTEXT, seed) for seed in range(3))
    of_first, of_second, of_beside = (oracle_logprobs(oracle, t) for t in (first, second, beside))
    feed(device, [(0, 0, beside[:7])])

    # Past every window and original RoPE length, then a shorter request in the same slot.
    prompt = 2 * CHUNK + 5
    assert_close(decode_logprobs(device, 2, first, prompt), of_first[prompt - 1 :])
    assert_close(decode_logprobs(device, 2, second[:6], 2), of_second[1:6])

    # Slot 0 has been an idle row all along. Now two rows share a run.
    actual = feed(device, [(2, 6, second[6:7]), (0, 7, beside[7:8])])
    assert_close(actual, [of_second[6], of_beside[7]])


def check_state_size(device, config, is_exact):
    """The planner counts the state that a card's program has. The simulator may keep more."""
    size = measure(config)
    planned = size.kv_per_token * CONTEXT + size.state_per_slot
    held = sum(np.prod(tensor.shape[1:]) for tensor in device.signature.states.values())
    message = f"A slot has {held} elements of state, and the planner counts {planned}."
    assert held == planned if is_exact else held >= planned, message
