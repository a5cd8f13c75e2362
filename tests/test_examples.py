"""Every example on a tiny model, and two of them as a user runs them."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import vllm
from transformers import AutoTokenizer

from tests import stand_in
from tests.adapters import make_adapter
from tests.families import SMOLLM, make_checkpoint
from tests.models.vision import make_vision_model
from tests.servers import FORK
from tests.speech import WHISPER
from tests.stand_in.compiler import in_process
from vllm_qaic.backends.card import compiler

EXAMPLES = Path(__file__).parent.parent / "examples"
# Each example's arguments, and what it must print. A word in braces is a fixture.
TINY = {
    "qaic.py": ("--model {chat}", r"8 prompts on 4 slots\n.*\nOutput: \d+ tokens"),
    "qaic_classify.py": ("--model {classifier}", r"LABEL_0 \([01]\.\d\d\): I want"),
    "qaic_disagg.py": ("--model {chat}", r"\(4 tokens from .*\n.*stopped:\n.*\(0 tokens from"),
    "qaic_embed.py": ("--model {embedder}", r"has 64 numbers.*\n +1\.00  A cat"),
    "qaic_lora.py": ("--model {chat} {adapter}", r"(?s)base model: My .*adapter\d*: My "),
    "qaic_ngram_suffix.py": ("--model {chat}", r"(?s)\nngram:.*drafts;.*\nsuffix:.*drafts;"),
    "qaic_score.py": ("--model {classifier}", r"Berlin\?\n1\. .*\n2\. .*\n3\. "),
    "qaic_spd.py": ("--model {chat} --draft {chat}", r"accepted [1-9]\d* of \d+ drafts"),
    "qaic_vision_language.py": ("--model {llava}", r"Q: What color is the circle\?\nA: "),
    "qaic_whisper.py": (f"--model {WHISPER}", r"espeak-ng, 0 s: Good morning"),
}
# tests/server/test_clients.py and tests/fleet/test_together.py run these against their servers.
CLIENT = "openai_chat_completion_client.py"
RAG_CLIENT = "openai_rag_client.py"
CHAT_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<image>' }}{% endfor %}{% endfor %}"
)


def run_example(name, *arguments):
    """The output of an example that runs in a process of its own."""
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def with_tokenizer(folder, source, family="llama", **changes):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(folder)
    return make_checkpoint(folder, family, vocab_size=len(tokenizer), **changes)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """One checkpoint, and so one export, for all the examples that generate from text."""
    return with_tokenizer(tmp_path_factory.mktemp("chat"), SMOLLM, max_position_embeddings=512)


@pytest.fixture(scope="module")
def adapter(chat, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), chat).lora_path


@pytest.fixture(scope="module")
def embedder(byte_tokenizer, tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("bert"), byte_tokenizer, "bert", task="embed")


@pytest.fixture(scope="module")
def classifier(byte_tokenizer, tmp_path_factory):
    """With one label, it can score too."""
    folder = tmp_path_factory.mktemp("bert")
    return with_tokenizer(folder, byte_tokenizer, "bert", task="classify", num_labels=1)


@pytest.fixture(scope="module")
def llava(byte_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    make_vision_model(folder, "llava", byte_tokenizer)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 2048
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return folder


@pytest.fixture
def cheap_engines(monkeypatch):
    """Each `LLM` runs in this process until the test ends, and each server forks its engine."""
    for name, value in (FORK | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}).items():
        monkeypatch.setenv(name, value)
    engines = []

    def start(*args, stock=vllm.LLM, **kwargs):
        engines.append(stock(*args, **kwargs))
        return engines[-1]

    monkeypatch.setattr(vllm, "LLM", start)
    yield
    for llm in engines:
        llm.llm_engine.engine_core.shutdown()


def test_no_example_is_left_out():
    assert {path.name for path in EXAMPLES.glob("*.py")} == {*TINY, CLIENT, RAG_CLIENT}


@pytest.mark.parametrize("name", TINY)
def test_on_a_tiny_model(name, request, cheap_engines, monkeypatch, capfd):
    arguments, expected = TINY[name]
    words = [
        str(request.getfixturevalue(word.strip("{}"))) if word.startswith("{") else word
        for word in arguments.split()
    ]
    monkeypatch.setattr(sys, "argv", [name, *words])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert re.search(expected, capfd.readouterr().out)


@pytest.mark.parametrize(
    ("variables", "chips"),
    [
        ({}, {0}),
        ({"QAIC_VISIBLE_DEVICES": "4,5,6,7"}, {4, 5, 6, 7}),
        ({"VLLM_QAIC_PRESET": "baseline"}, {0}),
    ],
    ids=["one chip", "chips 4 to 7", "baseline"],
)
def test_the_main_example_on_the_stand_in(
    variables, chips, chat, cheap_engines, monkeypatch, capfd, tmp_path
):
    sdk = stand_in.install(tmp_path, chips=8)
    monkeypatch.setattr(compiler, "run_compiler", in_process(sdk.root))
    for name, value in (sdk.environ | {"VLLM_QAIC_CARD_TRIAL": "1"} | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["qaic.py", "--model", chat])
    with sdk.activate():
        runpy.run_path(str(EXAMPLES / "qaic.py"), run_name="__main__")
    assert re.search(TINY["qaic.py"][1], capfd.readouterr().out)
    # The small copy, and the model.
    assert len(sdk.compiles()) == 2 and sdk.held() == chips


def test_the_main_example_answers():
    output = run_example("qaic.py")
    assert "A: The capital of France is Paris" in output
    assert "Marta Holm" in output.partition("first keeper")[2]
    assert output.count("the CPU simulates the card") == 1
    assert "tokens/s" in output


def test_each_adapter_of_the_lora_example_has_learnt_its_animal():
    output = run_example("qaic_lora.py")
    assert "penguin: My favourite animal is the penguin" in output
    assert "camel: My favourite animal is the camel" in output
