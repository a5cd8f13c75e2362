"""Record what a release stores and reports, for later code to be tested against.

In a checkout of that release: PYTHONPATH=. python path/to/record.py NEW_FOLDER
Its card program is the stand-in's, not the SDK's. Never record a release's folder again.
"""

import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from vllm.config import KVTransferConfig

from tests import stand_in
from tests.engines import engine, generate
from tests.families import make_checkpoint, random_tokens
from tests.services import free_port
from vllm_qaic.cli import main
from vllm_qaic.features.kv_transfer.stores import SHARED_MEMORY
from vllm_qaic.tools.proxy.catalogue import read_catalogue

SIZES = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
PROMPT = random_tokens(20, vocab=64)
FLAGS = "model --max-model-len 64 --max-num-seqs 4 --long-prefill-token-threshold 16"
SWITCH = """\
format_version: 1
default_model: embed
models:
  chat:
    model: an/author
    quantization: mxfp6
    max-model-len: 64
    enable_prefix_caching: false
    lora_modules: [a=first, b=second]
    additional_config: {device_group: [0, 1]}
  embed:
    model: another/author
    trust_remote_code: true
    revision: null
"""


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    return {p for k, v in value.items() for p in (f"{prefix}.{k}", *key_paths(v, f"{prefix}.{k}"))}


def report(words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([*words.split(), "--json"]) == 0
    return sorted(key_paths(json.loads(out.getvalue())))


def write(file, value):
    file.write_text(json.dumps(value, indent=1) + "\n")


def record_programs(out, sdk):
    answers = {}
    for name, flags, environ in (
        ("sim", "", {}),
        ("sim-mxfp6", "--quantization mxfp6 --kv-cache-dtype mxint8", {}),
        ("card", "", sdk.environ),
    ):
        with mock.patch.dict(os.environ, environ):
            keys = report(f"compile {FLAGS} {flags} -o {out / name}")
        ready = {"override_qaic_config": {"qpc_path": str(out / name)}}
        with engine("model", environ, additional_config=ready) as llm:
            (result,) = generate(llm, [PROMPT], max_tokens=4, logprobs=0)
        steps = result.outputs[0].logprobs
        answers[name] = [[token, entry.logprob] for step in steps for token, entry in step.items()]
    write(out / "answers.json", {"prompt": PROMPT, **answers})
    return keys


def record_cache(out):
    """The manifests of the export and of the simulator's MXFP6 program."""
    for file in Path("cache/qaic").glob("*/*/manifest.json"):
        key = json.loads(file.read_bytes())["key"]
        if file.parts[2] == "exports":
            shutil.copy(file, out / "export-manifest.json")
        elif file.parts[2] == "programs" and key["spec"]["mxfp6"]:
            shutil.copy(file, out / "program-manifest.json")


def record_entry(out):
    port = free_port()
    role = KVTransferConfig(kv_connector="QaicConnector", kv_role="kv_producer", kv_port=port)
    with engine("model", kv_transfer_config=role) as llm:
        generate(llm, [PROMPT], max_tokens=1)
        # The folder goes with the engine.
        while not (entries := list(SHARED_MEMORY.glob(f"vllm-qaic-*-{port}/[!.]*"))):
            time.sleep(0.01)
        shutil.copytree(entries[0].parent, out / "handoff")


def record(out):
    make_checkpoint("model", dtype=torch.float16, **SIZES)
    shutil.copytree("model", out / "model", ignore=shutil.ignore_patterns("generation_*"))
    sdk = stand_in.install("sdk")
    sdk.configure(exact_state=True)
    # A checkpoint's own stamp would hold its path.
    stamp = mock.patch("vllm_qaic.checkpoints.checkpoint.file_stamp", lambda file: [file.name])
    with sdk.activate(), stamp:
        reports = {"compile": record_programs(out, sdk)}
        record_cache(out)
        record_entry(out)
    reports |= {words: report(words) for words in ("doctor", "cache list", "cache clear")}
    reports["plan"] = report(f"plan {FLAGS}")
    write(out / "report-keys.json", reports)
    (out / "switch.yaml").write_text(SWITCH)
    catalogue = read_catalogue(out / "switch.yaml")
    write(out / "switch-arguments.json", dict(models=catalogue.models, default=catalogue.default))


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    destination.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["VLLM_CACHE_ROOT"] = f"{scratch}/cache"
        record(destination)
