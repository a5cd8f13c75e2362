"""vllm-qaic eval, against figures that transformers alone gives."""

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoTokenizer
from vllm import EngineArgs

from tests.devices import checkpoint_of, config_of, decode_logprobs, open_device, tiny_spec
from tests.families import load_oracle, make_checkpoint, oracle_logprobs, random_tokens
from tests.outliers import kl, outlier_checkpoint, rounded
from vllm_qaic.config import CompilerOptions
from vllm_qaic.errors import QaicCompilationComplete
from vllm_qaic.features.refine.oracle import oracle

TEXT = "The tide turns at noon.\nBoats wait in the café's lee until the harbour light goes green."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return outlier_checkpoint(tmp_path_factory.mktemp("eval"))


@pytest.fixture
def evaluate(command, byte_tokenizer, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    tiny = ("--tokenizer", byte_tokenizer, "--max-model-len=64", "--max-num-seqs=4")
    return lambda model, *flags: command("eval", model, *tiny, *flags)


def test_the_figures_on_a_card(evaluate, model, byte_tokenizer, exact_sdk, monkeypatch, tmp_path):
    for name, value in exact_sdk.environ.items():
        monkeypatch.setenv(name, value)
    # As Notepad saves it.
    (tmp_path / "text").write_text(TEXT + "\n", encoding="utf-8-sig", newline="\r\n")
    flags = ("--text", tmp_path / "text", "--quantization=mxfp6", "--max-kl=1e-4", "--json")
    result = evaluate(model, *flags)
    report = result.json
    assert (result.code, report["backend"], report["overflows"]) == (1, "card", [])
    assert "Comparing: 100%" in result.err and "Ranking layers: 100%" in result.err

    tokens = AutoTokenizer.from_pretrained(byte_tokenizer).encode(TEXT)
    pieces = [tokens[:63], tokens[63:]]

    def logprobs(lm, pieces=pieces):
        return np.concatenate([oracle_logprobs(lm, piece)[:-1] for piece in pieces])

    exact, served = logprobs(load_oracle(model)), logprobs(rounded(model))
    following = (range(len(exact)), pieces[0][1:] + pieces[1][1:])
    expected = {
        "tokens": len(tokens) - 2,
        "mean_kl": kl(exact, served).mean(),
        "worst_kl": kl(exact, served).max(),
        "top_token_agreement": (exact.argmax(-1) == served.argmax(-1)).mean(),
        "perplexity": np.exp(-served[following].mean()),
        "float32_perplexity": np.exp(-exact[following].mean()),
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected, rel=5e-3)
    names = ["lm_head", *(f"model.layers.{at}" for at in range(3))]
    alone = {n: kl(exact[:62], logprobs(rounded(model, only=n), pieces[:1])).mean() for n in names}
    assert {row["layer"]: row["kl"] for row in report["layers"]} == pytest.approx(alone, rel=1e-2)
    assert report["layers"][0]["layer"] == max(alone, key=alone.get)


def test_the_list_that_it_writes_ends_the_overflow(evaluate, model, store, tmp_path):
    lm = load_oracle(model).requires_grad_(False)
    lm.model.layers[1].mlp.up_proj.weight *= 1e3
    lm.model.layers[1].mlp.down_proj.weight *= 1e3
    lm.save_pretrained(folder := str(tmp_path / "large"))
    file = tmp_path / "float32.yaml"
    result = evaluate(folder, "--tokens=252", "--max-kl=1e-5", "--write-node-precision-info", file)
    assert result.code == 0 and "248 tokens of 4 text(s)" in result.out
    assert "model.layers.1" in result.out and "model.layers.0" not in result.out

    def overflows(listing):
        compiler = CompilerOptions(node_precision_info=listing)
        config = config_of(backend="reference", reference_fp16=True, compiler=compiler)
        device = open_device(folder, store, tiny_spec(), config)
        decode_logprobs(device, 0, random_tokens(20), 18)
        return device.overflows

    (listed,) = yaml.safe_load(file.read_text()).values()
    assert {*listed} >= {*overflows(None)} > set() and overflows(file) == []


def test_the_simulators_list_is_for_the_cards_graph(evaluate, tiny, sdk, monkeypatch, tmp_path):
    lm = load_oracle(tiny("mixtral")).requires_grad_(False)
    for weight in lm.model.layers[1].mlp.experts.parameters():
        weight *= 150
    lm.save_pretrained(folder := str(tmp_path / "large"))
    file = tmp_path / "float32.yaml"
    report = evaluate(folder, "--tokens=16", "--write-node-precision-info", file, "--json").json
    assert report["backend"] == "sim" and report["overflows"]
    for name, value in sdk.environ.items():
        monkeypatch.setenv(name, value)
    keys = {"override_qaic_config": dict(compile_only=True, node_precision_info=str(file))}
    sizes = dict(max_model_len=64, max_num_seqs=4, skip_tokenizer_init=True)
    # A name that the card's graph lacks would be a ConfigError.
    with pytest.raises(QaicCompilationComplete) as done:
        EngineArgs(folder, **sizes, additional_config=keys).create_engine_config()
    # The list names values among the experts, which stand for both forms of them.
    given = (done.value.folder / "node_precision.yaml").read_text()
    assert "/MatMul" in given.partition("lanes/")[2] and "gathered/flat_results" in given


def test_an_embedder_gets_cosines(evaluate, model, byte_tokenizer, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_QAIC_BACKEND", "reference")
    (tmp_path / "text").write_text("One line.\n\nAnd another.")
    flags = ("--runner=pooling", "--quantization=mxfp6", "--text", tmp_path / "text", "--json")
    report = evaluate(model, *flags).json
    encode = AutoTokenizer.from_pretrained(byte_tokenizer).encode
    cosines = [
        torch.cosine_similarity(
            *(lm.model(ids).last_hidden_state[:, -1] for lm in (load_oracle(model), rounded(model)))
        ).item()
        for ids in (torch.tensor([encode(line)]) for line in ("One line.", "And another."))
    ]
    distances = [1 - report["mean_cosine"], 1 - report["worst_cosine"]]
    assert distances == pytest.approx([1 - np.mean(cosines), 1 - min(cosines)], rel=1e-2)
    assert len(report["layers"]) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_oracle_is_the_same_with_no_room_for_weights(tmp_path, dtype):
    model = make_checkpoint(tmp_path, "mixtral", dtype=dtype)
    ids = torch.tensor([random_tokens(9)])
    with oracle(checkpoint_of(model), keeps_weights=False) as lm:
        actual = lm(ids).logits
    torch.testing.assert_close(actual, load_oracle(model)(ids).logits)


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (None, (), "cannot read"),
        (b" \n", (), "is empty"),
        ("café".encode("cp1252"), (), "UTF-8"),
        ("text".encode("utf-16-le"), (), "UTF-16"),
        (b"text", ("--tokens=1",), "--tokens"),
        (b"text", ("--max-kl=nan",), "--max-kl"),
        (b"text", ("--runner=pooling", "--max-kl=1"), "An embedder has no KL"),
        (b"text", ("--model=other",), "Remove --model"),
        (b"text", ("--load-format=dummy",), "weights are random"),
        (b"text", ("--write-node-precision-info=/proc/list.yaml",), "cannot write"),
        (b"text", ("--max-logprobs=5",), "Remove --max-logprobs"),
    ],
)
def test_a_bad_flag_is_one_message(evaluate, model, tmp_path, content, flags, words):
    if content:
        (tmp_path / "text").write_bytes(content)
    result = evaluate(model, "--text", tmp_path / "text", *flags)
    assert (result.code, result.out) == (2, "") and words in result.err
