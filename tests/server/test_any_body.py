"""Whatever the body, the answer is a 200 or a 4xx, and the engine lives."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.server.bodies import CONSTRAINTS, INTEGERS, Bodies, assert_no_server_error
from tests.server.models import NAME

MESSAGES = [{"role": "user", "content": "Hi"}]
COMPLETION = dict(prompt="Hi", max_tokens=3)
CHAT = dict(messages=MESSAGES, max_tokens=3)
# Each route, with a body that it accepts. Those that take a path or change the server are left out.
VALID = {
    "/v1/completions": COMPLETION,
    "/v1/completions/render": COMPLETION,
    "/v1/chat/completions": CHAT,
    "/v1/chat/completions/render": CHAT,
    "/v1/chat/completions/batch": CHAT | dict(messages=[MESSAGES] * 2),
    "/v1/responses": dict(input="Hi", max_output_tokens=3),
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": dict(messages=MESSAGES),
    "/inference/v1/generate": dict(token_ids=[5, 6], sampling_params=dict(max_tokens=3)),
    "/tokenize": {},
    "/detokenize": dict(tokens=[5]),
    "/v1/completions/derender": {},
    "/v1/chat/completions/derender": {},
}


@pytest.fixture(scope="module")
def http(server):
    with server.client(timeout=60) as client:
        yield client
        assert client.get("/health").is_success


@pytest.fixture(scope="module")
def bodies(http):
    return Bodies(http.get("/openapi.json").json())


@pytest.mark.parametrize("route", VALID)
@given(data=st.data())
def test_a_body_from_the_routes_schema(http, bodies, route, data):
    body = data.draw(bodies.of(route, VALID[route] | dict(model=NAME)))
    assert_no_server_error(http, route, body)


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
@given(data=st.data())
def test_invocations(http, bodies, route, data):
    assert_no_server_error(http, "/invocations", data.draw(bodies.of(route, VALID[route])))


@pytest.mark.parametrize("mode", ["stream", "use_beam_search", "echo"])
@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
@given(data=st.data())
def test_the_other_ways_to_answer(http, bodies, route, mode, data):
    assert_no_server_error(http, route, data.draw(bodies.of(route, VALID[route] | {mode: True})))


@given(constraint=CONSTRAINTS, stops=st.lists(INTEGERS, max_size=2), stream=st.booleans())
def test_a_grammar_with_stop_tokens(http, constraint, stops, stream):
    body = dict(COMPLETION, structured_outputs=constraint, stop_token_ids=stops, stream=stream)
    assert_no_server_error(http, "/v1/completions", body)
