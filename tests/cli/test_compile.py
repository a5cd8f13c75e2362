import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from vllm import SamplingParams

from tests.devices import CHUNK, CONTEXT, SLOTS, backend_for, decode_logprobs, tiny_spec
from tests.engines import assert_logprobs_match, engine, generate, keys
from tests.families import TOLERANCE, load_oracle, make_checkpoint, oracle_logprobs, random_tokens
from tests.speech import WHISPER, audio_prompt, speak
from vllm_qaic import __version__
from vllm_qaic.cli import main
from vllm_qaic.program.description import describe

OVERRIDES = f'{{"override_qaic_config": {{"prefill_seq_len": {CHUNK}}}}}'
TINY = ("--max-model-len", CONTEXT, "--max-num-seqs", SLOTS, "--additional-config", OVERRIDES)


def test_the_program_can_be_moved_and_run(command, tiny, tmp_path):
    (tmp_path / "out").mkdir()
    result = command("compile", tiny("llama"), *TINY, "-o", tmp_path / "out", "--json")
    assert (result.code, result.json["backend"]) == (0, "sim")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert list(tmp_path.iterdir()) == [moved]
    assert not {"manifest.json", "last_used"} & {file.name for file in moved.iterdir()}

    backend, tokens = backend_for("sim", tiny_spec()), random_tokens(20)
    spec = describe(moved, backend).spec
    assert set(spec.shapes) >= set(tiny_spec().shapes[:2])
    actual = decode_logprobs(backend.load(moved, spec), 0, tokens, 18)
    expected = oracle_logprobs(load_oracle(tiny("llama")), tokens)[17:]
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE, rtol=0)


def test_whispers_two_programs_serve_with_no_weights(command, tmp_path):
    result = command("compile", WHISPER, "--max-num-seqs", 2, "-o", tmp_path / "out")
    assert result.code == 0, result.err
    cached = Path(hf_hub_download(WHISPER, "config.json")).parent
    model = shutil.copytree(
        cached, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    settings = dict(skip_tokenizer_init=False, max_model_len=None, max_num_seqs=None)
    settings |= dict(long_prefill_token_threshold=0) | keys(qpc_path=tmp_path / "out")
    with engine(str(model), {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}, **settings) as llm:
        (heard,) = llm.generate(audio_prompt(speak("Good morning.")), SamplingParams(temperature=0))
    assert "morning" in heard.outputs[0].text.lower()
    assert not (tmp_path / "cache/qaic/programs").exists()


def test_a_drafts_program_is_copied_and_served(command, tiny, tmp_path):
    draft = make_checkpoint(tmp_path / "draft", seed=3, num_hidden_layers=1)
    drafts = dict(method="draft_model", model=draft, num_speculative_tokens=2)
    flags = (*TINY, "--skip-tokenizer-init", "--speculative-config", json.dumps(drafts))
    result = command("compile", tiny("llama"), *flags, "-o", tmp_path / "out")
    assert result.code == 0, result.err
    Path(draft, "model.safetensors").unlink()
    with engine(tiny("llama"), speculative_config=drafts, **keys(qpc_path=tmp_path / "out")) as llm:
        (output,) = generate(llm, [random_tokens(20)], max_tokens=6, logprobs=-1)
    assert_logprobs_match(output, load_oracle(tiny("llama")))


def test_the_version_is_named(command, tiny, tmp_path, capfd):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capfd.readouterr().out == f"vllm-qaic {__version__}\n"
    command("compile", tiny("llama"), *TINY, "-o", tmp_path)
    assert json.loads((tmp_path / "program.json").read_text())["version"] == __version__


def test_a_folder_in_use_is_refused_before_the_model_is_read(command, tmp_path):
    (tmp_path / "mine").write_text("keep")
    result = command("compile", tmp_path / "no-model", "-o", tmp_path)
    assert result.code == 2
    assert "not an empty folder" in result.err
    assert (tmp_path / "mine").read_text() == "keep"


def test_a_failure_leaves_nothing(command, tmp_path):
    result = command("compile", tmp_path / "no-model", "-o", tmp_path / "out")
    assert result.code == 2
    assert "no-model is not a folder" in result.err
    assert not list(tmp_path.iterdir())
