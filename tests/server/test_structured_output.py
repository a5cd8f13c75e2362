"""The model is random, so only the grammar's mask can give its output a form."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.server.models import NAME

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
CODE = r"[A-F]{3}-[0-9]{4}"
COLOURS = ["deep red", "sea green", "blue"]
SUM = 'root ::= digit "+" digit "=" digit\ndigit ::= [0-9]'
CONSTRAINTS = [
    ({"json": SCHEMA}, lambda text: jsonschema.Draft7Validator(SCHEMA).is_valid(json.loads(text))),
    ({"regex": CODE}, lambda text: re.fullmatch(CODE, text)),
    ({"choice": COLOURS}, lambda text: text in COLOURS),
    ({"grammar": SUM}, lambda text: re.fullmatch(r"\d\+\d=\d", text)),
]
CHAT = dict(model=NAME, messages=[{"role": "user", "content": "Weather?"}], max_tokens=120)
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}


def complete(client, prompt, max_tokens, temperature=0, **extra):
    settings = dict(max_tokens=max_tokens, temperature=temperature, seed=1, extra_body=extra)
    return client.completions.create(model=NAME, prompt=prompt, **settings).choices[0]


@pytest.mark.parametrize("temperature", [0, 1])
def test_constrained_and_free_requests_share_batches(client, greedy, temperature):
    # Lengths differ, so that some rows are in mid-prefill while others are masked.
    prompts = [f"{temperature} {n}" + " and so on" * (n * 7 % 16) for n in range(8)]
    with ThreadPoolExecutor(2 * len(prompts)) as pool:
        pairs = [
            (
                pool.submit(complete, client, prompt, 60, temperature, structured_outputs=form),
                pool.submit(complete, client, prompts[-1 - n], 3 + 2 * n),
            )
            for n, (prompt, (form, _)) in enumerate(zip(prompts, CONSTRAINTS * 2, strict=True))
        ]
    for n, ((bound, free), (_, fits)) in enumerate(zip(pairs, CONSTRAINTS * 2, strict=True)):
        assert bound.result().finish_reason == "stop"
        assert fits(bound.result().text), bound.result().text
        assert free.result().text == greedy(prompts[-1 - n], 3 + 2 * n)


def test_a_chat_follows_its_response_format(client):
    form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
    [choice] = client.chat.completions.create(**CHAT, temperature=0, response_format=form).choices
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_tool_call_fits_the_tools_schema(client, tokenizer, tool_choice):
    # Left to chance, the model would pad the call with white space, or go on calling.
    wanted = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list('{}[]":,<>'))]
    bias = {str(token): 100 - 30 * bool(place) for place, token in enumerate(wanted)}
    [choice] = client.chat.completions.create(
        **CHAT, temperature=0, tools=[TOOL], tool_choice=tool_choice, logit_bias=bias
    ).choices
    assert choice.message.tool_calls, choice
    for call in choice.message.tool_calls:
        assert call.function.name == "weather"
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("rule", [dict(allowed_token_ids=[5]), dict(min_tokens=30)])
def test_rules_that_leave_no_token_fail_only_their_request(client, http, greedy, rule, temperature):
    body = dict(model=NAME, prompt="Pick", max_tokens=40, logprobs=1, temperature=temperature)
    body |= dict(rule, structured_outputs={"choice": COLOURS})
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(complete, client, "Meanwhile", 20)
        answer = http.post("/v1/completions", json=body)
    # vLLM's scheduler ends a request whose token the grammar rejects, and reports an error.
    assert answer.is_error or answer.json()["choices"][0]["text"] in COLOURS
    assert beside.result().text == greedy("Meanwhile", 20)
    assert http.get("/health").is_success


@pytest.mark.parametrize(
    ("more", "status"),
    [
        (dict(allowed_token_ids=[7]), 200),
        (dict(min_tokens=8), 400),
        (dict(ignore_eos=True), 400),
        (dict(use_beam_search=True), 400),
    ],
)
def test_a_grammar_wins_over_other_rules_or_the_request_is_refused(http, more, status):
    body = dict(prompt="Well?", max_tokens=9, structured_outputs={"choice": ["yes", "no"]})
    reply = http.post("/v1/completions", json=body | more)
    assert reply.status_code == status
    assert next(iter(more)) in reply.text or reply.json()["choices"][0]["text"] in ("yes", "no")
