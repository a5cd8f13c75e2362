"""Three tiny resident models, for the tests and for the soak."""

import json
import shutil
import sys

import psutil

from tests.families import make_checkpoint

COMMAND = [sys.executable, "-m", "vllm_qaic.cli"]
TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def write_models(folder, tokenizer, chat):
    """Gives the file that lists them."""
    shutil.copytree(chat, folder / "chat")
    config = json.loads((folder / "chat/config.json").read_text())
    (folder / "chat/config.json").write_text(json.dumps(config | dict(max_position_embeddings=256)))
    make_checkpoint(folder / "embed", "bert", task="embed")
    make_checkpoint(folder / "rerank", "bert", task="classify", num_labels=1)
    (folder / "chat.jinja").write_text(TEMPLATE)
    models = {name: dict(model=name, tokenizer=tokenizer) for name in ("chat", "embed", "rerank")}
    models["chat"] |= dict(chat_template="chat.jinja", max_num_seqs=2)
    (folder / "models.json").write_text(json.dumps(dict(resident=[*models], models=models)))
    return folder / "models.json"


def request(alias, text="Hello"):
    """A route and a body."""
    route, fields = {
        "chat": ("completions", dict(prompt=text, max_tokens=4, temperature=0)),
        "embed": ("embeddings", dict(input=text)),
        "rerank": ("rerank", dict(query=text, documents=["a", "b"])),
    }[alias]
    return f"/v1/{route}", fields | dict(model=alias)


def server_of(proxy, number):
    """The process that listens on the socket of that resident model."""
    for process in psutil.Process(proxy.process.pid).children(recursive=True):
        if any(str(own.laddr).endswith(f"/{number}") for own in process.net_connections("unix")):
            return process
    raise LookupError(number)
