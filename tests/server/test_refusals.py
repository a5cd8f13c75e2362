"""Requests that stock vLLM answers with a 500, or with a text that only seems complete."""

import json

import openai
import pytest

from tests.server.bodies import assert_no_server_error
from tests.server.models import CONTEXT, NAME
from vllm_qaic.frontend.json_values import MAX_NESTING

COMPLETION = dict(model=NAME, prompt="Hi", max_tokens=9, temperature=0)
BEAMS = dict(use_beam_search=True, n=2)
JSON = {"content-type": "application/json"}


def complete(http, **fields):
    return assert_no_server_error(http, "/v1/completions", COMPLETION | fields)


def assert_refused(reply, named):
    assert reply.status_code == 400 and named in reply.text, reply.text


@pytest.mark.parametrize(
    "constraint",
    [
        dict(grammar='root ::= "a" root'),
        dict(grammar="root ::= root"),
        dict(grammar='root ::= "a" other\nother ::= "b" root | other'),
        dict(json={"$ref": "#"}),
        dict(json=dict(type="object", properties={"a": {"$ref": "#"}}, required=["a"])),
    ],
)
def test_a_grammar_that_no_text_can_complete(http, constraint):
    assert_refused(complete(http, structured_outputs=constraint), "structured_outputs")


@pytest.mark.parametrize(
    "constraint",
    [
        dict(grammar='root ::= "a" root | "b"'),
        dict(json=dict(type="object", properties={"a": {"$ref": "#"}})),
    ],
)
def test_a_grammar_may_refer_to_itself_if_it_has_a_way_out(http, constraint):
    assert complete(http, structured_outputs=constraint).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_dead_end_gives_its_reason(http, stream):
    """The tokenizer has no token for this byte."""
    reply = complete(http, structured_outputs=dict(choice=["a\x04b"]), stream=stream)
    assert "no token fits" in reply.text and reply.status_code == (200 if stream else 400)


def test_a_stream_of_responses_ends_with_the_reason_for_its_refusal(client):
    with pytest.raises(openai.APIError, match="vllm_xargs"):
        body = dict(vllm_xargs={"unknown": 1})
        list(client.responses.create(model=NAME, input="Hi", stream=True, extra_body=body))


def test_a_stop_token_that_the_grammar_needs_ends_the_text(http, tokenizer):
    stops = [token for text, token in tokenizer.get_vocab().items() if text.startswith("~")]
    reply = complete(http, structured_outputs=dict(choice=["~"]), stop_token_ids=stops)
    assert reply.json()["choices"][0]["stop_reason"] in stops


@pytest.mark.parametrize("text", ["a\nb", "\ta\r", 'a"\\', "a\x0cb"])
def test_a_choice_with_control_characters(http, text):
    reply = complete(http, structured_outputs=dict(choice=[text]))
    assert reply.json()["choices"][0]["text"] == text


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (dict(BEAMS, echo=True, logprobs=1), "echo"),
        (dict(BEAMS, length_penalty=-1000), "length_penalty"),
        (dict(bad_words=["\ud800"]), "bad_words"),
        (dict(prompt=["Hi", "\udfff"]), "prompt"),
        (dict(user="\ud800"), "user"),
        # Each of these prompts would pass alone.
        (
            dict(prompt=[[5] * (CONTEXT // 2)] * 64, n=64, temperature=1, prompt_logprobs=20),
            "limit",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_vllm_fails_on(http, fields, named):
    assert_refused(complete(http, **fields), named)


@pytest.mark.parametrize("route", ["/invocations", "/v1/completions", "/tokenize"])
@pytest.mark.parametrize("depth", [MAX_NESTING + 2, 2000])
def test_deep_nesting(http, route, depth):
    nested = "[" * depth + "]" * depth
    for body in (nested, f'{{"prompt": {nested}}}'):
        assert_refused(http.post(route, content=body, headers=JSON), str(MAX_NESTING))


def test_deep_nesting_within_a_string(http):
    schema = json.dumps(dict(const="NESTED")).replace('"NESTED"', "[" * 2000 + "]" * 2000)
    assert complete(http, structured_outputs=dict(json=schema)).status_code == 400


def test_an_adapter_in_the_home_of_no_user(http):
    reply = http.post("/v1/load_lora_adapter", json=dict(lora_name="x", lora_path="~nouser/x"))
    assert_refused(reply, "no such folder")


def test_an_adapter_while_asleep(http, first_adapter):
    body = dict(lora_name="later", lora_path=first_adapter.lora_path)
    http.post("/sleep").raise_for_status()
    try:
        assert_refused(http.post("/v1/load_lora_adapter", json=body), "asleep")
    finally:
        http.post("/wake_up").raise_for_status()
    http.post("/v1/load_lora_adapter", json=body).raise_for_status()
    assert complete(http, model="later").status_code == 200
    http.post("/v1/unload_lora_adapter", json=dict(lora_name="later")).raise_for_status()
