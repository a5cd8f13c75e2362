"""One server for the whole folder, on the card back end with a stand-in SDK."""

import json

import anthropic
import openai
import pytest
from transformers import AutoTokenizer

from tests import stand_in
from tests.adapters import make_adapter
from tests.families import load_oracle
from tests.server.models import FLAGS, make_chat_model
from tests.servers import serve


def pytest_collection_modifyitems(items):
    """The test that stops the shared server must be the last of those that use it."""
    users = [place for place, item in enumerate(items) if "server" in item.fixturenames]
    ordered = sorted((items[place] for place in users), key=lambda item: "sigterm" in item.name)
    for place, item in zip(users, ordered, strict=True):
        items[place] = item


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def oracle(model):
    return load_oracle(model)


@pytest.fixture(scope="session")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="session")
def greedy(oracle, tokenizer):
    """greedy(prompt, count) is transformers' text after a string or a chat."""

    def continuation(prompt, count):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, tokenize=False
            )
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = oracle.generate(**inputs, max_new_tokens=count, do_sample=False)
        # vLLM holds back the bytes of a character that is not complete.
        return tokenizer.decode(tokens[0, -count:]).rstrip("\N{REPLACEMENT CHARACTER}")

    return continuation


@pytest.fixture(scope="session")
def card(tmp_path_factory):
    sdk = stand_in.install(tmp_path_factory.mktemp("sdk"))
    # In fp16, this model's large keys would move a logprob by more than the tolerance.
    sdk.configure(exact_state=True)
    return sdk


@pytest.fixture(scope="session")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="session")
def first_adapter(model, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), model)


@pytest.fixture(scope="session")
def server(model, card, traces, first_adapter):
    profiler = dict(profiler="torch", torch_profiler_dir=str(traces))
    flags = [
        *FLAGS,
        f"--profiler-config={json.dumps(profiler)}",
        "--enable-prompt-tokens-details",
        "--enable-auto-tool-choice",
        "--enable-lora",
        f"--lora-modules=first={first_adapter.lora_path}",
        "--enable-sleep-mode",
        "--shutdown-timeout=2",
        "--tool-call-parser=hermes",
    ]
    environ = card.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with serve(model, flags, environ, log=traces.parent / "server.log") as server:
        yield server


@pytest.fixture
def http(server):
    with server.client() as client:
        yield client


@pytest.fixture
def client(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    settings = dict(api_key="none", max_retries=0, http_client=transport)
    with openai.OpenAI(base_url=f"{server.url}/v1", **settings) as client:
        yield client


@pytest.fixture
def messages(server):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    settings = dict(api_key="none", max_retries=0, http_client=transport)
    with anthropic.Anthropic(base_url=server.url, **settings) as client:
        yield client.messages
