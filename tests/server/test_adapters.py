"""Adapters come and go while the server runs."""

import numpy as np
import openai
import pytest

from tests.adapters import ATTENTION, adapted_oracle, make_adapter
from tests.families import TOLERANCE, oracle_logprobs, random_tokens

PROMPT = random_tokens(40, seed=8)


def assert_serves(client, name, model, lora):
    answer = client.completions.create(
        model=name, prompt=PROMPT, max_tokens=1, temperature=0, logprobs=0
    )
    expected = oracle_logprobs(adapted_oracle(model, lora), PROMPT)[-1].max()
    np.testing.assert_allclose(answer.choices[0].logprobs.token_logprobs, expected, atol=TOLERANCE)


def test_an_adapter_from_the_command_line(client, model, first_adapter):
    assert_serves(client, "first", model, first_adapter)


def test_a_new_adapter_under_an_old_name_needs_no_compile(client, http, card, model, tmp_path):
    compiles, body = len(card.compiles()), dict(lora_name="swapped", lora_path=str(tmp_path))
    for number in (3, 4):
        lora = make_adapter(tmp_path, model, number)
        http.post("/v1/load_lora_adapter", json=body).raise_for_status()
        assert_serves(client, "swapped", model, lora)
        http.post("/v1/unload_lora_adapter", json=dict(lora_name="swapped")).raise_for_status()
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="swapped", prompt=PROMPT)
    assert len(card.compiles()) == compiles


def test_an_unsupported_adapter_gets_a_400(http, model, tmp_path):
    make_adapter(tmp_path, model, target_modules=ATTENTION, use_dora=True)
    answer = http.post("/v1/load_lora_adapter", json=dict(lora_name="d", lora_path=str(tmp_path)))
    assert answer.status_code == 400 and "DoRA" in answer.text
    assert http.get("/health").is_success
