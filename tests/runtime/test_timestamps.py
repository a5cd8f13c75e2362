"""Whisper's rules and segments, against transformers' own."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import generation
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from vllm_qaic.features.multimodal.speech_segments import split_window
from vllm_qaic.runtime.sampling.whisper_rules import WhisperRules

END, ZERO, VOCABULARY = 8, 12, 40
SUPPRESSED, SUPPRESSED_FIRST = [2, 9, 10], [3, END]


def decoded(seed, has_timestamps=True, written=()):
    """Random tokens that follow the rules. Each row must be masked as transformers masks it."""
    random, output = np.random.default_rng(seed), []
    latest = [None, 0, 4][seed % 3]
    config = SimpleNamespace(no_timestamps_token_id=ZERO - 1, eos_token_id=END)
    config.max_initial_timestamp_index = latest
    oracle = generation.LogitsProcessorList([
        generation.SuppressTokensAtBeginLogitsProcessor(SUPPRESSED_FIRST, 1),
        generation.SuppressTokensLogitsProcessor(SUPPRESSED),
        *[generation.WhisperTimeStampLogitsProcessor(config, begin_index=1)] * has_timestamps,
    ])  # fmt: skip
    rules = WhisperRules(
        END, ZERO, SUPPRESSED, SUPPRESSED_FIRST, list(written), [], has_timestamps, latest
    )
    while len(output) < 12 and END not in output:
        row = random.normal(size=VOCABULARY).astype(np.float32)
        row[ZERO:] -= np.linspace(0.5, 4, VOCABULARY - ZERO)
        expected = oracle(torch.tensor([[0, *written, *output]]), torch.tensor(row[None]))
        rules.apply(row, output)
        np.testing.assert_array_equal(row, expected[0])
        output.append(int(row.argmax()))
    return [token for token in output if token != END]


@pytest.mark.parametrize(("has_timestamps", "written"), [(True, []), (True, [ZERO]), (False, [])])
def test_the_same_tokens_are_masked(has_timestamps, written):
    for seed in range(20):
        decoded(seed, has_timestamps, written)


def test_a_window_splits_into_the_same_segments():
    advances = set()
    for tokens in map(decoded, range(100)):
        expected, advance = WhisperGenerationMixin._retrieve_segment(
            torch.tensor(tokens), [None], torch.zeros(1), ZERO, [100], 2, 1, 2, 0, 0, False,
            torch.zeros(1, 1),
        )  # fmt: skip
        segments, ours = split_window(tokens, ZERO, 100)
        assert ours == advance
        advances.add(ours)
        for segment, other in zip(segments, expected, strict=True):
            words = [token for token in other["tokens"].tolist() if token < END]
            assert [token for token in tokens[segment.span] if token < END] == words
            assert segment.start == other["start"]
            # transformers ends a segment that never closes at the timestamp that opened it.
            assert segment.end == (other["end"] if tokens[segment.span][-1] > tokens[0] else 100)
    assert 100 in advances and len(advances) > 5
