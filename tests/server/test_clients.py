"""The real openai and anthropic clients get what transformers would give."""

import numpy as np
import pytest

from tests.families import TOLERANCE, oracle_logprobs, random_tokens
from tests.server.models import CHUNK, NAME
from tests.test_examples import run_example

PROMPT = "The river runs past the mill"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
COUNT = 6
GREEDY = dict(model=NAME, temperature=0)


def test_a_completion_whole_and_streamed(client, greedy, tokenizer):
    request = dict(GREEDY, prompt=PROMPT, max_tokens=COUNT)
    whole = client.completions.create(**request)
    pieces = [chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)]
    assert whole.choices[0].text == "".join(pieces) == greedy(PROMPT, COUNT)
    assert whole.choices[0].finish_reason == "length"
    assert whole.usage.total_tokens == len(tokenizer.encode(PROMPT)) + COUNT


def test_a_stop_string_ends_a_completion(client, greedy):
    text = greedy(PROMPT, COUNT)
    stop = text[len(text) // 2 :][:4]
    [choice] = client.completions.create(**GREEDY, prompt=PROMPT, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")


@pytest.mark.parametrize("max_tokens", [1, 0])
def test_echo_scores_a_batch_as_lm_evaluation_harness_asks(client, oracle, max_tokens):
    context = random_tokens(2 * CHUNK + 3)
    prompts = [[*context, *random_tokens(length)] for length in (1, CHUNK)] + [[7], [7, 8]]
    # The harness sends one context with several endings, so the cache holds it the second time.
    for _ in range(2):
        answer = client.completions.create(
            **GREEDY, prompt=prompts, max_tokens=max_tokens, logprobs=1, seed=1234, echo=True
        )
        for prompt, choice in zip(prompts, answer.choices, strict=True):
            rows, scores = oracle_logprobs(oracle, prompt)[:-1], choice.logprobs
            assert len(scores.token_logprobs) == len(prompt) + max_tokens
            assert scores.token_logprobs[0] is None
            given = scores.token_logprobs[1 : len(prompt)]
            best = [max(top.values()) for top in scores.top_logprobs[1 : len(prompt)]]
            np.testing.assert_allclose(given, rows[range(len(rows)), prompt[1:]], atol=TOLERANCE)
            np.testing.assert_allclose(best, rows.max(axis=1), atol=TOLERANCE)


def test_a_chat_whole_and_streamed(client, greedy):
    request = dict(GREEDY, messages=CHAT, max_completion_tokens=COUNT)
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert whole.choices[0].message.content == streamed == greedy(CHAT, COUNT)
    assert last.usage.completion_tokens == COUNT
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_a_response_whole_and_streamed(client, greedy):
    request = dict(GREEDY, input=CHAT[0]["content"], max_output_tokens=COUNT)
    events = client.responses.create(**request, stream=True)
    streamed = "".join(e.delta for e in events if e.type == "response.output_text.delta")
    assert client.responses.create(**request).output_text == streamed == greedy(CHAT, COUNT)


def test_a_message_whole_and_streamed(messages, greedy):
    request = dict(model=NAME, messages=CHAT, max_tokens=COUNT, extra_body={"temperature": 0})
    whole = messages.create(**request)
    with messages.stream(**request) as stream:
        streamed = "".join(stream.text_stream)
    assert whole.content[0].text == streamed == greedy(CHAT, COUNT)
    assert (whole.stop_reason, whole.usage.output_tokens) == ("max_tokens", COUNT)


def test_a_messages_tokens_are_counted(messages, tokenizer):
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    counted = messages.count_tokens(model=NAME, messages=CHAT)
    assert counted.input_tokens == len(tokenizer.encode(prompt))


@pytest.mark.parametrize("flags", [[], ["--stream"]])
def test_the_example_client_prints_the_answer(server, greedy, flags, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    flags = [*flags, f"--base-url={server.url}/v1", f"--max-tokens={COUNT}", CHAT[0]["content"]]
    assert run_example("openai_chat_completion_client.py", *flags) == greedy(CHAT, COUNT) + "\n"
