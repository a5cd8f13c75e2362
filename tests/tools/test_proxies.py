"""HTTP's rules for proxies, bad requests and lost servers, for the switch and for the router."""

import asyncio
import functools
import json
from unittest import mock

import pytest
from aiohttp import web

from tests.tools.mocks import Upstream, front_of, message
from vllm_qaic.frontend import body_limits
from vllm_qaic.tools.proxy import liveness, relay
from vllm_qaic.tools.proxy.model_server import ModelServer

both = pytest.mark.parametrize("kind", ["switch", "router"])
KEY = "Authorization: Bearer secret"
CHUNKED = "Transfer-Encoding: chunked"


def in_a_loop(test):
    return functools.wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


async def never(request):
    await asyncio.Event().wait()


async def until(condition):
    async with asyncio.timeout(20):
        while not await condition():
            await asyncio.sleep(0.01)


@both
@in_a_loop
async def test_headers_for_one_connection_stop_at_the_front(kind):
    hop = ["TE: trailers", "Proxy-Authorization: Basic eA==", "Proxy-Connection: close"]
    hop += ["Keep-Alive: timeout=5", "Connection: x-one ,X-Two", "Connection: x-three"]
    hop += ["X-One: 1", "X-Two: 2", "X-Three: 3"]

    async def answer(request):
        headers = {"Connection": "X-Hop", "X-Hop": "1", "Proxy-Authenticate": "Basic", "X-End": "1"}
        return web.json_response({}, headers=headers)

    async with front_of(kind) as front:
        front.upstream.answer = answer
        kept = ["X-Kept: a", "X-Kept: b", "Via: 1.1 first"]
        status, head, _ = await front.send("POST /v1/completions?a=%2F", *hop, *kept, body=b"{}")
    assert status == 200 and "x-end" in head
    assert "x-hop" not in head and "proxy-authenticate" not in head
    assert len(front.producer.seen) == (kind == "router")
    for seen in front.upstream.seen + front.producer.seen:
        assert {*map(str.lower, seen.headers)} == {"host", "content-length", "via", "x-kept"}
        assert seen.target == "/v1/completions?a=%2F"
        assert seen.headers.getall("X-Kept") == ["a", "b"]
        first, own = seen.headers.getall("Via")
        assert first == "1.1 first" and own.startswith("1.1 vllm-qaic")


@both
@pytest.mark.parametrize("line", ["GET /v1/models", "GET /health", "DELETE /v1/x", "GET /v1/x"])
@in_a_loop
async def test_a_body_never_spills_into_the_next_request(kind, line):
    async with front_of(kind) as front, front.connection() as send:
        for first in (
            message(line, body=b"hello"),
            message(line, "Connection: content-length", body=b"hello"),
            message(line, CHUNKED) + b"5\r\nhello\r\n0\r\n\r\n",
        ):
            assert (await send(first))[0] == 200
            assert (await send(message("POST /v1/next", body=b"next")))[0] == 200
            assert front.upstream.seen[-1][1::2] == ("/v1/next", b"next")
            assert front.upstream.seen[-2].body == (
                b"" if kind + line == "switchGET /v1/models" else b"hello"
            )


@both
@in_a_loop
async def test_max_forwards_counts_down(kind):
    async with front_of(kind) as front:
        assert await front.status("OPTIONS /v1/x", "Max-Forwards: 0") == 204
        assert await front.status("TRACE /v1/x", "Max-Forwards: 0") == 405
        assert not front.upstream.seen
        assert await front.status("OPTIONS /v1/x", "Max-Forwards: 3") == 200
        assert front.upstream.seen[0].headers.getall("Max-Forwards") == ["2"]


@in_a_loop
async def test_a_router_that_is_its_own_consumer_says_so():
    async with front_of("router") as front:
        await front.send("GET /health")
        assert (
            await front.status("GET /health", f"Via: {front.upstream.seen[0].headers['Via']}")
            == 508
        )


@both
@in_a_loop
async def test_no_bad_request_gets_a_500(kind, monkeypatch):
    monkeypatch.setattr(body_limits, "MAX_BODY_BYTES", 2**19)
    bodies = [
        b"",
        b"\xff",
        b"[]",
        b"null",
        b'{"model": "\\ud800"}',
        b'{"model": 1e999}',
        b"[" * 10**5,
    ]
    bodies += [b'{"model":%s%s}' % (b"[" * n, b"]" * n) for n in (*range(940, 1000, 3), 10**5)]
    async with front_of(kind) as front:
        for body in bodies:
            assert await front.status("POST /v1/completions", body=body) == 200
            assert front.upstream.seen[-1].body == body
            if kind == "switch":
                assert await front.status("POST /v1/models/switch", body=body) == 400
        for line in (
            "GET //a/b",
            "GET /%ff%00",
            "GET /\xff?\xff",
            "GET /a%0Ab",
            "OPTIONS *",
            "GET /[",
        ):
            assert await front.status(line) < 500, line
        for line in ("GET /v1/models", "POST /v1/completions", "OPTIONS /x", "POST /tokenize"):
            for header in (
                "X-A: \xff",
                "Authorization: Bearer \xff",
                "Content-Type: \xff; charset=none",
                "Content-Encoding: gzip",
                "Connection: ,",
                "Connection: host",
                "Connection: upgrade\r\nUpgrade: h2c",
                "Expect: nothing",
                "Max-Forwards: \xc2\xb2",
                "Max-Forwards: " + "9" * 5000,
            ):
                assert await front.status(line, header, body=b"{}") < 500, (line, header)
        assert await front.status("POST /v1/completions", body=bytes(2**19 + 1)) == 413
        async with front.connection() as send:
            assert (await send(message("POST /v1/completions", CHUNKED) + b"zz\r\n"))[0] == 400


@both
@in_a_loop
async def test_too_large_a_body_stops_at_the_front(kind, monkeypatch):
    monkeypatch.setattr(body_limits, "MAX_BODY_BYTES", 100)
    monkeypatch.setattr(body_limits, "MAX_VALUES", 10)
    line, ids = "POST /v1/completions", json.dumps(dict(prompt=[5] * 11)).encode()
    async with front_of(kind) as front:
        assert await front.status(line, body=ids) == 413
        assert await front.status(line, "Content-Length: 101") == 413
        async with front.connection() as send:
            assert (await send(message(line, CHUNKED) + b"65\r\n" + bytes(101)))[0] == 413
        assert not front.upstream.seen and not front.producer.seen
        assert await front.status(line, "Content-Type: multipart/form-data", body=ids) == 200


@both
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/models/switch"])
@in_a_loop
async def test_a_body_that_stops_coming_gets_a_408(kind, path, monkeypatch):
    monkeypatch.setattr(relay, "BODY_SECONDS", 0.01)
    async with front_of(kind) as front:
        assert await front.status(f"POST {path}", "Content-Length: 5") == 408


@both
@in_a_loop
async def test_the_key_guards_every_route_that_does_work(kind):
    paths = ["/invocations", "/tokenize", "/adapters", "/sleep", "/v1/completions", "/new"]
    paths += ["/v1/models/switch", "/health/../tokenize", "//tokenize", "/metrics"]
    async with front_of(kind, ["secret"]) as front:
        for path in paths:
            for wrong in ([], ["Authorization: Bearer other"], ["Authorization: Basic secret"]):
                status, head, _ = await front.send(f"POST {path}", *wrong, body=b"{}")
                assert status == 401 and "www-authenticate: bearer" in head, path
        assert await front.status("GET /v1/models") == 401
        assert not front.upstream.seen and not front.producer.seen
        for line in ("GET /health", "POST /ping", "GET /metrics", "OPTIONS /v1/completions"):
            assert await front.status(line) == 200
        assert await front.status("POST /invocations", KEY, body=b"{}") == 200


@in_a_loop
async def test_a_router_with_no_key_guards_with_the_consumers():
    async def as_vllm(request):
        is_known = request.headers.get("Authorization") == "Bearer secret"
        return web.json_response({}, status=200 if is_known or request.path[:3] != "/v1" else 401)

    async with front_of("router") as front:
        front.upstream.answer = as_vllm
        for path in ("/invocations", "/v1/../invocations", "/v1/%2e%2e/invocations"):
            assert await front.status(f"POST {path}", body=b"{}") == 401
        front.producer.answer = as_vllm
        assert await front.status("POST /v1/completions", body=b"{}") == 401
        assert "/invocations" not in [seen.target for seen in front.upstream.seen]
        assert await front.status("POST /invocations", KEY, body=b"{}") == 200
        assert await front.status("GET /health") == 200


@pytest.mark.parametrize(
    ("reply", "status", "expected"),
    [
        *((text, 200, 502) for text in ("[]", "null", "3", '"a"', '{"kv_transfer_params": [1]}')),
        ("{}", 401, 502),
        ("{", 200, 200),
        ("[]", 500, 200),
        ("", 307, 200),
        ('{"kv_transfer_params": null}', 200, 200),
    ],
)
@in_a_loop
async def test_a_producer_that_fails_is_passed_over_and_a_strange_one_reported(
    reply, status, expected
):
    async def answer(request):
        headers = {"Location": "/elsewhere", "Content-Type": "application/json"}
        return web.Response(body=reply.encode(), status=status, headers=headers)

    async with front_of("router") as front:
        front.producer.answer = answer
        actual, _, body = await front.send("POST /v1/completions", body=b"{}")
    assert actual == expected and len(front.producer.seen) == 1
    assert (b"--prefill" in body) == (expected == 502)


@both
@in_a_loop
async def test_a_server_that_answers_nothing_gives_a_504_and_a_slow_one_is_awaited(
    kind, monkeypatch
):
    monkeypatch.setattr(liveness, "PROBE_EVERY_SECONDS", 0.01)
    probed = asyncio.Event()

    async def slow(request):
        probed.set() if request.path == "/version" else await probed.wait()
        return web.json_response({})

    async with front_of(kind) as front:
        front.upstream.answer = slow
        assert await front.status("POST /v1/completions", body=b"{}") == 200
        monkeypatch.setattr(liveness, "PROBE_SECONDS", 0.01)
        front.upstream.answer = never
        assert await front.status("POST /v1/completions", body=b"{}") == 504
        assert await front.status("GET /v1/models") == (200 if kind == "switch" else 504)


@both
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (b"", 503),
        (b"nonsense\r\n\r\n", 502),
        (b"HTTP/1.1 200 OK\r\nA: \xff\r\nContent-Length: 0\r\n\r\n", 200),
    ],
)
@in_a_loop
async def test_a_reply_that_is_not_http_is_a_502(kind, reply, expected):
    async def answer(request):
        request.transport.write(reply)
        request.transport.close()
        return web.Response()

    async with front_of(kind) as front:
        front.upstream.answer = answer
        assert await front.status("POST /v1/x", body=b"{}") == expected
        assert await front.status("GET /v1/models") == (200 if kind == "switch" else expected)


@in_a_loop
async def test_a_server_that_has_stopped_listening_is_not_awaited_for_ever(monkeypatch):
    monkeypatch.setattr(liveness, "PROBE_EVERY_SECONDS", 0.01)
    monkeypatch.setattr(liveness, "PROBE_SECONDS", 0.05)
    async with Upstream().client() as client:
        with pytest.raises(TimeoutError):
            async with liveness.while_answering(client):
                await asyncio.sleep(20)


@in_a_loop
async def test_a_child_that_lives_and_fails_its_health_check_counts_as_lost(monkeypatch):
    monkeypatch.setattr(liveness, "PROBE_EVERY_SECONDS", 0.01)
    upstream, statuses = Upstream(), [503, 200, 200]

    async def answer(request):
        return web.Response(status=statuses.pop() if request.path == "/health" else 200)

    upstream.answer = answer
    async with upstream.listening(), upstream.client() as client, asyncio.timeout(20):
        await ModelServer.wait_until_lost(mock.Mock(client=client))
    assert not statuses


@in_a_loop
async def test_a_lost_child_fails_its_requests_and_is_replaced():
    async with front_of("switch") as front:
        healthy, front.upstream.answer = front.upstream.answer, never
        waiting = asyncio.create_task(front.status("POST /v1/completions", body=b"{}"))
        await until(lambda: asyncio.sleep(0, front.upstream.seen))
        front.upstream.answer = healthy
        front.children[0].lost.set()
        assert await waiting == 503

        async def is_healthy():
            return await front.status("GET /health") == 200

        await until(is_healthy)
        assert len(front.children) == 2


@in_a_loop
async def test_a_child_that_cannot_be_replaced_is_reported_until_a_switch():
    async with front_of("switch") as front:
        front.can_start = False
        front.children[0].lost.set()

        async def says_why():
            status, _, body = await front.send("GET /health")
            assert status == 503
            return b"No chip." in body

        await until(says_why)
        front.can_start = True
        _, _, body = await front.send("POST /v1/models/switch", body=b'{"model": "a"}')
        assert json.loads(body)["switched"] and await front.status("GET /health") == 200
