"""Whisper's rules for timestamps, against transformers' logits processor."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.generation import WhisperTimeStampLogitsProcessor

from vllm_qaic.sampling.timestamps import Timestamps

END, ZERO, VOCABULARY = 8, 12, 40


@pytest.mark.parametrize("seed", range(20))
def test_the_same_tokens_are_masked(seed):
    random, output = np.random.default_rng(seed), []
    config = SimpleNamespace(no_timestamps_token_id=ZERO - 1, eos_token_id=END, bos_token_id=END)
    oracle = WhisperTimeStampLogitsProcessor(config, begin_index=1)
    for _ in range(12):
        row = random.normal(size=VOCABULARY).astype(np.float32)
        row[ZERO:] -= 1.5
        expected = oracle(torch.tensor([[0, ZERO, *output]]), torch.tensor(row[None]))[0].numpy()
        Timestamps(END, ZERO).apply(row, output)
        np.testing.assert_array_equal(row, expected)
        output.append(int(row.argmax()))
