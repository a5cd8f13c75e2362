"""The one check that every family of decoders passes, in CI and in the census."""

import numpy as np
import torch

from tests.devices import CHUNK, CONTEXT, decode_logprobs, feed
from tests.families import TOLERANCE, oracle_logprobs, random_tokens
from vllm_qaic.graph import names
from vllm_qaic.models.measure import measure
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row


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


@torch.no_grad()
def check_embeddings(device, oracle, width):
    """A prompt of vectors gives what `inputs_embeds` does, and one of tokens is as before."""
    given = torch.randn(CONTEXT, width, generator=torch.Generator().manual_seed(0)) / 5
    inputs = {names.IMAGE_EMBEDS: given.numpy(), names.IS_IMAGE: np.ones((CONTEXT, 1), np.int64)}
    row = Row(0, 0, [0] * CONTEXT, True, per_token=inputs)
    actual = np.concatenate(device.run(pack_rows([row], device.spec)[0]))[-1]
    expected = oracle(inputs_embeds=given[None]).logits[0, -1]
    assert_close(torch.tensor(actual).log_softmax(0), expected.log_softmax(0))
    tokens = random_tokens(CONTEXT)
    assert_close(feed(device, [(1, 0, tokens)])[0], oracle_logprobs(oracle, tokens)[-1])


def check_state_size(device, config, is_exact):
    """The planner counts the state that a card's program has. The simulator may keep more."""
    size = measure(config).size
    planned = size.kv_per_token * CONTEXT + size.state_per_slot
    held = sum(np.prod(tensor.shape[1:]) for tensor in device.signature.states.values())
    message = f"A slot has {held} elements of state, and the planner counts {planned}."
    assert held == planned if is_exact else held >= planned, message
