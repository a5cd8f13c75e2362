"""What users stored with a release still opens. `record.py` made each release's folder."""

import json
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

from tests.devices import build
from tests.engine.test_disaggregation import consume, role, was_transferred
from tests.engines import ONE_PROCESS, assert_logprobs_match, engine, generate, keys
from tests.families import TOLERANCE, load_oracle, random_tokens
from tests.released.record import FLAGS, report
from tests.services import free_port
from vllm_qaic.features.kv_transfer import entries
from vllm_qaic.features.kv_transfer.stores import SHARED_MEMORY
from vllm_qaic.program.description import read_description
from vllm_qaic.program.prune import list_items
from vllm_qaic.store import MANIFEST, Store
from vllm_qaic.tools.proxy.catalogue import read_catalogue

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/answers.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def read(file):
    return json.loads(file.read_bytes())


@pytest.mark.parametrize("name", ["sim", "sim-mxfp6", "card"])
def test_a_program_gives_the_answers_that_it_gave(release, name, sdk):
    sdk.configure(exact_state=True)
    answers = read(release / "answers.json")
    ready = {"override_qaic_config": {"qpc_path": str(release / name)}}
    environ = sdk.environ if name == "card" else {}
    with engine(str(release / "model"), environ, additional_config=ready) as llm:
        (result,) = generate(llm, [answers["prompt"]], max_tokens=4, logprobs=0)
    steps = result.outputs[0].logprobs
    actual = [[token, entry.logprob] for step in steps for token, entry in step.items()]
    assert actual == [pytest.approx(pair, abs=2e-3) for pair in answers[name]]
    if name != "sim-mxfp6":
        assert_logprobs_match(result, load_oracle(release / "model"))


def test_a_cache_entry_opens_and_an_outdated_one_is_not_reused(release, tmp_path):
    store, manifest = Store(tmp_path), read(release / "program-manifest.json")
    old = tmp_path / "programs" / manifest["digest"]
    shutil.copytree(release / "sim-mxfp6", old)
    shutil.copy(release / "program-manifest.json", old / MANIFEST)
    assert store.find("programs", manifest["key"]).path == old
    assert [(item.label, item.backend) for item in list_items(store)] == [("model", "sim")]

    new = build(str(release / "model"), store, read_description(old).spec)
    (export,) = tmp_path.glob(f"exports/*/{MANIFEST}")
    configs = (
        read(own)["key"]["checkpoint"]["config"]
        for own in (export, release / "export-manifest.json")
    )
    assert next(configs) == next(configs)
    assert new.exported and new.compiled and old.is_dir()


def test_a_consumer_goes_on_from_a_hand_off_entry(release, monkeypatch):
    monkeypatch.setattr(entries, "time", mock.Mock(wraps=time, time=lambda: 0))
    port, model = free_port(), str(release / "model")
    with engine(model, **role("kv_consumer", port)) as llm:
        (folder,) = SHARED_MEMORY.glob(f"vllm-qaic-*-{port}")
        for entry in (release / "handoff").iterdir():
            shutil.copy(entry, folder)
        (result,) = consume(llm, [read(release / "answers.json")["prompt"]])
    assert was_transferred(result)
    assert_logprobs_match(result, load_oracle(model))


def test_a_switch_config_gives_the_same_arguments(release):
    catalogue = read_catalogue(release / "switch.yaml")
    expected = read(release / "switch-arguments.json")
    assert {name: list(words) for name, words in catalogue.models.items()} == expected["models"]
    assert catalogue.default == expected["default"]


def test_the_reports_keep_their_keys(release, tmp_path, monkeypatch):
    shutil.copytree(release / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    more = {"compile": f" {FLAGS} -o program", "plan": f" {FLAGS}"}
    for words, paths in read(release / "report-keys.json").items():
        assert set(report(words + more.get(words, ""))) >= set(paths), words


def test_a_program_whose_sizes_the_first_release_measured_otherwise():
    """It recorded a KV head for each of Qwen3.5's query heads."""
    folder = Path(__file__).parent / "21d3042/qwen3.5"
    with engine(str(folder / "model"), **keys(qpc_path=folder / "sim")) as llm:
        (result,) = generate(llm, [random_tokens(37, vocab=64)], max_tokens=4, logprobs=-1)
    assert_logprobs_match(result, load_oracle(folder / "model"))


KERNELS = Path(__file__).parent / "cdea829/kernels"


@pytest.mark.parametrize(
    ("name", "operators", "settings"),
    [
        ("rings", "RingAttention ExpertMatMul RmsNorm SwiGlu", {}),
        ("mxfp6", "Linear ExpertMatMul", dict(quantization="mxfp6", kv_cache_dtype="mxint8")),
        ("four-bit", "MatMulNBits ExpertMatMul", {}),
        ("pages", "PagedAttention LayerNorm", keys(paged_kv=True)),
    ],
)
def test_the_first_kernels_programs_give_what_new_ones_do(name, operators, settings):
    old = onnx.load(KERNELS / name / "sim/model.onnx", load_external_data=False)
    assert {node.op_type for node in old.graph.node} >= set(operators.split())
    logprobs = []
    for given in (keys(qpc_path=KERNELS / name / "sim"), settings):
        with engine(str(KERNELS / name / "model"), ONE_PROCESS, **given) as llm:
            (result,) = generate(llm, [random_tokens(50, vocab=64)], max_tokens=4, logprobs=-1)
        steps = result.outputs[0].logprobs
        logprobs.append([[step[token].logprob for token in range(64)] for step in steps])
    np.testing.assert_allclose(*logprobs, atol=TOLERANCE)
