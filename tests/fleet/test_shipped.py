"""The folder that `compile` writes, as the model of an engine with no other argument."""

import json
import os
import shlex
import shutil
from unittest import mock

import pytest
import torch
from vllm import LLM, EngineArgs

from tests.engines import assert_logprobs_match, generate
from tests.families import load_oracle, make_checkpoint, random_tokens
from tests.heads.heads import eagle3_for
from tests.stand_in import install
from vllm_qaic.errors import ConfigError
from vllm_qaic.program.shipped.record import read_shipped
from vllm_qaic.tools.proxy.arguments import engine_of, parse_server

SIZES = ("--max-model-len=64", "--max-num-seqs=2")


@pytest.fixture
def served(monkeypatch, tmp_path):
    """served(model) is an engine in this process, on a precompiled program."""
    engines = []

    def start(model, **arguments):
        monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        engines.append(LLM(str(model), **arguments))
        assert engines[-1].llm_engine.vllm_config.qaic_plan.main.precompiled
        return engines[-1]

    yield start
    for llm in engines:
        llm.llm_engine.engine_core.shutdown()


def compiled(command, model, output, *flags):
    result = command("compile", model, *SIZES, *flags, "-o", output)
    assert result.code == 0, result.err
    return output


def test_a_repository_serves_with_its_draft_head(
    command, served, hub, tiny, byte_tokenizer, tmp_path
):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    eagle3_for(str(model), tmp_path / "head")
    drafts = dict(method="eagle3", model=str(tmp_path / "head"), num_speculative_tokens=2)
    flags = (f"--tokenizer={byte_tokenizer}", f"--speculative-config={json.dumps(drafts)}")
    compiled(command, model, hub.folder, *flags, "--hf-token=hf_secret")
    assert "secret" not in (hub.folder / "serve.json").read_text()
    assert not [*hub.folder.rglob("*.safetensors")]
    for folder in (model, tmp_path / "head"):
        shutil.rmtree(folder)

    llm = served(hub.name, max_logprobs=-1)
    assert llm.llm_engine.vllm_config.qaic_plan.draft.precompiled
    (output,) = generate(llm, [random_tokens(20)], max_tokens=6, logprobs=-1)
    assert_logprobs_match(output, load_oracle(tiny("llama")))
    assert llm.get_tokenizer().encode("Hi") == [42, 75]


def test_a_head_that_the_host_applies_is_shipped(command, served, tiny, byte_tokenizer, tmp_path):
    tokens = dict(classifier_from_token=["a", "b"], method="no_post_processing")
    flags = ("--runner=pooling", "--convert=classify", f"--hf-overrides={json.dumps(tokens)}")
    flags += (f"--tokenizer={byte_tokenizer}", '--pooler-config={"use_activation": false}')
    folder = compiled(command, tiny("qwen3"), tmp_path / "out", *flags)
    before = {file: file.stat().st_mtime_ns for file in folder.rglob("*")}
    llm = served(folder)
    prompt = random_tokens(12)
    (result,) = llm.classify({"prompt_token_ids": prompt})
    labels = llm.get_tokenizer().convert_tokens_to_ids(["a", "b"])
    expected = load_oracle(tiny("qwen3"))(torch.tensor([prompt])).logits[0, -1, labels]
    assert result.outputs.probs == pytest.approx(expected.tolist(), abs=1e-3)
    # So a read-only volume will do, even for another user.
    assert before == {file: file.stat().st_mtime_ns for file in folder.rglob("*")}
    assert all(file.stat().st_mode & 0o004 for file in (folder, *before))

    shipped = json.loads((folder / "serve.json").read_text())
    for change, named in [
        (dict(arguments=dict(trust_remote_code=True)), "may not set 'trust_remote_code'"),
        (dict(keys=dict(override_qaic_config=dict(compiler_args="x"))), "'compiler_args'"),
        (dict(format_version=2), "newer"),
        (dict(source=5), "damaged"),
    ]:
        (folder / "serve.json").write_text(json.dumps(shipped | change))
        with pytest.raises(ConfigError, match=named):
            EngineArgs(str(folder)).create_engine_config()


def test_another_card_or_an_older_sdk_is_refused_with_the_command(command, tmp_path):
    model = make_checkpoint(tmp_path / "my model", num_hidden_layers=1)
    assert "needs the Apps SDK" in command("compile", model, "--card=pro", "-o", tmp_path / "x").err

    def host(name, version="1.22.0", **machine):
        return mock.patch.dict(os.environ, install(tmp_path / name, version, **machine).environ)

    def config(folder):
        return EngineArgs(str(folder)).create_engine_config()

    with host("builder", chips=0):
        flags = ("--card=ultra", "-tp=2", "--quantization=mxfp6", "--skip-tokenizer-init")
        folder = compiled(command, model, tmp_path / "ultra", *flags)
    with host("newer", "1.23.0"):
        assert config(folder).qaic_plan.main.config.chips.count == 2
    with host("older", "1.21.6"), pytest.raises(ConfigError, match=r"newer than this host's 1\.21"):
        config(folder)
    with host("standard", cores=14):
        with pytest.raises(ConfigError, match="takes 16 cores") as refusal:
            config(folder)
        assert "compiled for 16 cores" in command("plan", folder, "--card=standard").err
        *words, _ = shlex.split(str(refusal.value).partition(": vllm-qaic ")[2])
        assert command(*words, tmp_path / "again").code == 0
        program = config(tmp_path / "again").qaic_plan.main.precompiled
    assert (program.target.cores, program.chips, program.spec.formats.mxfp6) == (14, 2, True)


@pytest.mark.parametrize(
    ("keys", "flags", "again"),
    [
        (dict(mixed_batches=True), [], []),
        (dict(paged_kv=True), ["-tp=4"], ["--kv-cache-memory-bytes=400000"]),
        (
            dict(prefill_only=True, stages=2),
            ["-tp=2", "--no-enable-chunked-prefill"],
            ['--kv-transfer-config={"kv_connector": "QaicConnector", "kv_role": "kv_producer"}'],
        ),
    ],
    ids=["mixed", "paged", "producer"],
)
def test_a_folder_has_the_engine_of_its_source(command, tiny, tmp_path, keys, flags, again):
    def engine(*arguments):
        config = engine_of(parse_server([*map(str, arguments)])).create_engine_config()
        plan = config.qaic_plan
        sizes = (plan.settings.slots, plan.kv_blocks, plan.max_model_len, plan.main.spec.chunk)
        stages = plan.main.config.compiler.stages
        return *sizes, stages, config.scheduler_config.enable_chunked_prefill

    flags = [*flags, *again, "--max-model-len=64", "--skip-tokenizer-init"]
    flags += [f"--additional-config={json.dumps(dict(override_qaic_config=keys))}"]
    folder = tmp_path / "out"
    with mock.patch.dict(os.environ, install(tmp_path / "sdk").environ):
        with mock.patch.dict(os.environ, VLLM_QAIC_MAX_CORES="8"):
            report = json.loads(
                command("compile", tiny("llama"), *flags, "-o", folder, "--json").out
            )
        assert report["unsaved_flags"] == [flag.partition("=")[0] for flag in again]
        assert engine(folder, *again) == engine(tiny("llama"), *flags)
    assert '"max_cores": "8"' in " ".join(read_shipped(folder).source)
