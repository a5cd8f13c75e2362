"""Which server a request reaches, with mock servers behind the real proxies."""

import asyncio
import contextlib
from pathlib import Path

import aiohttp
import pytest
from aiohttp import test_utils, web
from prometheus_client.parser import text_string_to_metric_families

from tests.tools.mocks import Upstream
from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.proxy import supervisor
from vllm_qaic.tools.proxy.router import Router
from vllm_qaic.tools.proxy.switch import ModelSwitch


class Named(Upstream):
    def __init__(self, name, status=200):
        super().__init__()
        self.name, self.status = name, status

    async def answer(self, request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": self.name}, {"id": f"{self.name}-lora"}]})
        text = "# TYPE up gauge\nup 1\n" if request.path == "/metrics" else self.name
        return web.Response(text=text, status=self.status)


@contextlib.asynccontextmanager
async def client_of(app):
    async with test_utils.TestClient(test_utils.TestServer(app)) as http:
        yield http


@pytest.fixture
def scene(monkeypatch):
    """Runs play(http, children, failing) on two resident models, and two that take turns."""
    servers = {name: Named(name) for name in ("chat", "speech", "a", "b")}
    children, failing = {}, set()

    class Child:
        def __init__(self, name, socket):
            self.name, self.client, self.lost = name, servers[name].client(), asyncio.Event()
            self.wait_until_lost, self.stop = self.lost.wait, self.client.close
            children[name] = self

        def is_alive(self):
            return not self.lost.is_set()

        async def wait_until_ready(self):
            if self.name in failing:
                raise ConfigError("No chip.")

    async def run(play):
        async with contextlib.AsyncExitStack() as stack:
            for server in servers.values():
                await stack.enter_async_context(server.listening())
            board = ModelSwitch({n: n for n in servers}, [], Path(), "chat", ["chat", "speech"])
            await board.start()
            stack.push_async_callback(board.close)
            await play(await stack.enter_async_context(client_of(board.app())), children, failing)

    monkeypatch.setattr(supervisor, "ModelServer", Child)
    monkeypatch.setattr(supervisor, "RETRY_SECONDS", 0.02)
    return lambda play: asyncio.run(run(play))


async def reached(http, path="/v1/x", **request):
    async with http.post(path, **request) as reply:
        return await reply.text() if reply.ok else reply.status


def test_a_request_goes_by_its_model(scene):
    async def play(http, children, failing):
        for name, expected in dict(speech="speech", chat="chat", a=404, other=404).items():
            assert await reached(http, json={"input": {"model": "b"}, "model": name}) == expected
        assert await reached(http, json={"model": "speech-lora"}) == "speech"
        assert await reached(http, "/sleep?model=speech") == "speech"
        for body in (b"", b"[", b'{"model": 5}', b"[" * 9999):
            assert await reached(http, data=body) == "chat"
        form = aiohttp.FormData()
        form.add_field("file", b'name="model"\r\n\r\nchat' * 10**5, filename="model")
        form.add_field("model", "speech")
        assert await reached(http, data=form) == "speech"

        resident = dict(children)
        for name, other in ("ab", "ba"):
            assert '"switched": true' in await reached(
                http, "/v1/models/switch", json={"model": name}
            )
            assert [await reached(http, json={"model": n}) for n in (name, other)] == [name, 404]
        assert '"switched": false' in await reached(
            http, "/v1/models/switch", json={"model": "chat"}
        )
        assert resident.items() <= children.items()
        listed = (await (await http.get("/v1/models")).json())["data"]
        assert [own["id"] for own in listed][3:] == ["b", "chat-lora", "speech-lora", "b-lora"]

    scene(play)


def test_a_resident_model_is_started_until_it_starts(scene):
    async def up(http):
        families = text_string_to_metric_families(await (await http.get("/metrics")).text())
        return {(s.name, s.labels["model_name"]): s.value for f in families for s in f.samples}

    async def play(http, children, failing):
        failing.add("speech")
        children["speech"].lost.set()
        await asyncio.sleep(0.1)
        assert "speech stopped, and did not start" in await (await http.get("/health")).text()
        assert (await http.get("/health?model=chat")).ok
        assert [await reached(http, json={"model": n}) for n in ("chat", "speech")] == ["chat", 503]
        model_up = {("qaic:model_up", "chat"): 1, ("qaic:model_up", "speech"): 0}
        assert await reached(http, "/v1/models/switch", json={"model": "speech"}) == 503
        assert await up(http) == model_up | {("up", "chat"): 1}
        failing.clear()
        while not (await http.get("/health")).ok:
            await asyncio.sleep(0.02)
        assert await reached(http, json={"model": "speech"}) == "speech"

    scene(play)


def test_a_model_that_a_switch_has_started_is_not_started_again(scene):
    async def play(http, children, failing):
        own = supervisor.Supervisor({"a": "a"}, Path(), is_resident=False)
        await own.switch("a", 0)
        first = children["a"]
        await own.start("a")
        assert children["a"] is first
        await own.close()

    scene(play)


def test_the_router_takes_turns_and_passes_over_a_server_that_is_down_or_draining():
    async def play():
        servers = [Named("down"), Named("draining", 503), Named("a"), Named("b")]
        async with contextlib.AsyncExitStack() as stack:
            for server in servers[1:]:
                await stack.enter_async_context(server.listening())
            clients = [await stack.enter_async_context(own.client()) for own in servers]
            http = await stack.enter_async_context(client_of(Router([], clients, 5).app()))
            assert [await reached(http, "/v1/completions") for _ in range(4)] == [*"aaab"]
            servers[2].status = servers[3].status = 503
            assert await reached(http, "/v1/completions") == 503

    asyncio.run(play())
