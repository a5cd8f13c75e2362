"""`vllm-qaic serve` and its route."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from aiohttp.test_utils import TestClient, TestServer

from tests.families import load_oracle, oracle_logprobs
from tests.servers import serve
from vllm_qaic.cli import main
from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.proxy import supervisor
from vllm_qaic.tools.proxy import switch as proxy
from vllm_qaic.tools.proxy.catalogue import read_catalogue

COMMAND, PROMPT = [sys.executable, "-m", "vllm_qaic.cli"], [5, 6, 7]


def test_models_take_turns_behind_one_address(tiny, byte_tokenizer, sdk, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path / "broken")
    (tmp_path / "broken/model.safetensors").write_bytes(b"")
    models = {name: {"model": tiny(name), "max_model_len": 64} for name in ("llama", "qwen3")}
    (file := tmp_path / "models.json").write_text(
        json.dumps({"models": models | {"broken": {"model": "broken"}}})
    )
    sdk.configure(run_ms=30, exact_state=True)
    flags = ["--api-key=secret", f"--tokenizer={byte_tokenizer}", "--max-num-seqs=2"]

    with serve(file, flags, sdk.environ, command=COMMAND) as server, server.client() as http:

        def complete(model, **more):
            body = dict(model=model, prompt=PROMPT, temperature=0, logprobs=0, ignore_eos=True)
            return http.post("/v1/completions", json=body | dict(max_tokens=1) | more)

        def assert_serves(name):
            (actual,) = complete(name).json()["choices"][0]["logprobs"]["token_logprobs"]
            assert actual == pytest.approx(
                oracle_logprobs(load_oracle(tiny(name)), PROMPT)[-1].max(), abs=2e-3
            )
            assert sdk.held() == {0}

        def switch(**body):
            return http.post("/v1/models/switch", json=body)

        assert switch(model="qwen3").status_code == complete("llama").status_code == 401
        assert http.post("/invocations", json={"prompt": PROMPT}).status_code == 401
        http.headers["Authorization"] = "Bearer secret"
        assert [m["id"] for m in http.get("/v1/models").json()["data"]] == [*models, "broken"]
        assert_serves("llama")
        assert complete("qwen3").status_code == switch(model=tiny("qwen3")).status_code == 404
        assert switch(model="qwen3", drain_timeout=-1).status_code == 400
        assert switch(model="llama").json()["switched"] is False

        for target, current, timeout in (("qwen3", "llama", 60), ("llama", "qwen3", 0)):
            body = dict(model=current, prompt=PROMPT, max_tokens=60, ignore_eos=True, stream=True)
            with (
                http.stream("POST", "/v1/completions", json=body) as stream,
                ThreadPoolExecutor() as pool,
            ):
                lines = stream.iter_lines()
                next(lines)
                switching = pool.submit(switch, model=target, drain_timeout=timeout)
                if timeout:
                    assert "data: [DONE]" in lines and http.get("/health").is_success
                else:
                    with pytest.raises(Exception, match=r"incomplete|reset"):
                        list(lines)
                reply = switching.result().json()
            assert (reply["previous_model"], reply["current_model"]) == (current, target)
            assert reply["switched"] and reply["freed_memory_mb"] > 0
            assert_serves(target)

        failed = switch(model="broken")
        assert (
            failed.status_code == 500
            and "damaged" in failed.text
            and "serving: llama" in failed.text
        )
        assert_serves("llama")

        # The server leads a process group. Its engine outlives it, with the chip.
        family = psutil.Process(server.process.pid).children(recursive=True)
        (child,) = (process for process in family if os.getpgid(process.pid) == process.pid)
        child.kill()
        assert complete("llama").status_code == 503
        while not http.get("/health").is_success:
            time.sleep(0.1)
        assert_serves("llama")

        family = psutil.Process(server.process.pid).children(recursive=True)
        (engine,) = (process for process in family if "EngineCore" in " ".join(process.cmdline()))
        engine.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(complete, "llama")
            assert http.get("/health").status_code == 503 and waiting.result().is_server_error
        while not http.get("/health").is_success:
            time.sleep(0.1)
        assert_serves("llama")
        assert not re.search("'secret'|=secret", server.log.read_text())
    assert server.process.returncode == 0 and not sdk.held()


def test_a_switch_during_the_start_waits_for_it(monkeypatch, tmp_path):
    events, ready = [], asyncio.Event()

    class Server:
        def __init__(self, arguments, socket):
            self.name, self.wait_until_ready = arguments[0], ready.wait
            self.wait_until_lost = asyncio.Event().wait
            events.append(f"start {self.name}")

        async def stop(self):
            events.append(f"stop {self.name}")

    async def scene():
        board = proxy.ModelSwitch({"a": ["a"], "b": ["b"]}, [], tmp_path, "a")
        async with TestClient(TestServer(board.app())) as http:
            starting = asyncio.create_task(board.start())
            asked = asyncio.ensure_future(http.post("/v1/models/switch", json={"model": "b"}))
            await asyncio.sleep(0.2)
            assert (await http.get("/health")).status == 503 and events == ["start a"]
            ready.set()
            await starting
            assert (await (await asked).json())["previous_model"] == "a"

    monkeypatch.setattr(supervisor, "ModelServer", Server)
    asyncio.run(scene())
    assert events == ["start a", "stop a", "start b"]


def test_a_flag_that_the_address_overrules_is_refused(capsys):
    assert main(["serve", "models.yaml", "--served_model_name=x"]) == 2
    assert "Remove --served-model-name" in capsys.readouterr().err


def test_the_file_becomes_flags(tmp_path):
    (tmp_path / "chat.jinja").touch()
    text = """
        default_model: b
        models:
          a: {model: org/a, enable-lora: true, enable_prefix_caching: false, hf_overrides: {x: 1}}
          b: {model: org/b, chat_template: chat.jinja, lora_target_modules: [q_proj, v_proj]}
    """
    (file := tmp_path / "models.yaml").write_text(text, encoding="utf-16", newline="\r\n")
    catalogue = read_catalogue(file)
    assert catalogue.default == "b"
    assert catalogue.models == {
        "a": ["org/a", "--enable-lora", "--no-enable-prefix-caching", "--hf-overrides", '{"x": 1}'],
        "b": [
            "org/b",
            "--chat-template",
            f"{tmp_path}/chat.jinja",
            "--lora-target-modules",
            "q_proj",
            "v_proj",
        ],
    }


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "needs `models`"),
        ("models: {a: {max_model_len: 5}}", "needs `model`"),
        ("models: {a: {model: x}, a: {model: y}}", "twice"),
        ("{models: {a: {model: x}}, default_model: b}", "'b'"),
        ("models: {a: {model: x, quant_config: y}}", "quant_config"),
        ("{models: {a: {model: x}}, resident: [a, b]}", "resident has 'b'"),
        ("{models: {a: {model: x}}, resident: [a, a]}", "a twice"),
        ("{models: {a: {model: x}}, format_version: 2}", "newer"),
    ],
)
def test_a_bad_file_is_named(text, named, tmp_path):
    (tmp_path / "models.yaml").write_text(text)
    with pytest.raises(ConfigError, match=named):
        read_catalogue(tmp_path / "models.yaml")
