import numpy as np

from tests.devices import CHUNK, CONTEXT, SLOTS, backend_for, decode_logprobs, tiny_spec
from tests.families import TOLERANCE, load_oracle, oracle_logprobs, random_tokens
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
    assert set(spec.shapes) >= set(tiny_spec().shapes)
    actual = decode_logprobs(backend.load(moved, tiny_spec()), 0, tokens, 18)
    expected = oracle_logprobs(load_oracle(tiny("llama")), tokens)[17:]
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE, rtol=0)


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
