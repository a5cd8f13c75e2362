"""Every logprob of the vocabulary, against transformers with the same MXFP6 weights."""

import numpy as np
import pytest

from tests.e2e.shared import MODEL, PROMPTS, params

# In nats. They leave room for MXINT8 and for the device's arithmetic, which transformers lacks.
# The simulator measures 0.0026, 0.9 and 0.14.
MAX_MEAN_DIVERGENCE = 0.01
MAX_ERROR = 1.8
MAX_BIAS = 0.4


@pytest.fixture(scope="module")
def logprobs(llm):
    """Ours and transformers', each with a row for every generated token."""
    import torch
    from transformers import AutoModelForCausalLM

    from tests.families import round_linears

    results = llm.generate(
        PROMPTS, params(max_tokens=8, logprobs=-1, detokenize=False), use_tqdm=False
    )
    oracle = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if llm.llm_engine.vllm_config.qaic_plan.spec.formats.mxfp6:
        # A tied head is rounded, and the embeddings are not.
        oracle.lm_head.weight = torch.nn.Parameter(oracle.lm_head.weight.clone())
        round_linears(oracle)
    actual = []
    expected = []
    for result in results:
        prompt = result.prompt_token_ids
        output = result.outputs[0]
        with torch.no_grad():
            logits = oracle(torch.tensor([[*prompt, *output.token_ids]])).logits[0]
        expected.append(logits[len(prompt) - 1 : -1].log_softmax(-1).numpy())
        vocabulary = range(logits.shape[-1])
        actual += [[row[token].logprob for token in vocabulary] for row in output.logprobs]
    return np.array(actual), np.concatenate(expected)


@pytest.fixture(scope="module")
def errors(logprobs):
    """Logits are defined up to a constant in each row, which the median takes out."""
    difference = np.subtract(*logprobs)
    return difference - np.median(difference, axis=1, keepdims=True)


def test_the_distributions_agree(logprobs):
    actual, expected = logprobs
    divergence = (np.exp(expected) * (expected - actual)).sum(axis=1).mean()
    print(f"Mean KL divergence: {divergence:.4f}")
    assert divergence < MAX_MEAN_DIVERGENCE


def test_no_logit_is_far_off(errors):
    error = np.abs(errors).max()
    print(f"Largest error of a logit: {error:.3f}")
    assert error < MAX_ERROR


def test_no_token_is_off_throughout(errors):
    """Rounding noise averages out over the steps, so this finds a smaller fault that stays."""
    bias = np.abs(errors.mean(axis=0))
    print(f"Largest mean error of a token: {bias.max():.3f}, for token {bias.argmax()}")
    assert bias.max() < MAX_BIAS
