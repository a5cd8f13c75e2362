"""Each kind of program that an engine can ask for compiles on the strict stand-in."""

import json

import onnx
import onnx_ir as ir
import pytest
import yaml
from vllm import EngineArgs

from tests.devices import build, card, tiny_spec
from tests.families import FAMILIES, POOLING_FAMILIES
from tests.models.vision import CONTEXT, VISION_FAMILIES, make_vision_model
from tests.stand_in import compiler as stand_in_compiler
from tests.stand_in.precedents import unprecedented
from vllm_qaic.backends.card import compiler
from vllm_qaic.config import CompilerOptions
from vllm_qaic.errors import CompileError, ConfigError, QaicCompilationComplete
from vllm_qaic.graph.finalise import finalise
from vllm_qaic.program.description import read_description

SAMPLER = dict(
    aic_include_sampler=True, aic_include_guided_decoding=True, sample_without_top_k=True
)
LONG = dict(max_model_len=4096, max_num_seqs=16, hf_overrides=dict(max_position_embeddings=4096))
NGRAM = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_max=2)


@pytest.fixture
def graphs(sdk, monkeypatch):
    """Runs the compiler in this process, which saves its imports, and keeps what it was given."""
    seen = []

    def run(command, *_):
        (path,) = (word[3:] for word in command if word.startswith("-m="))
        seen.append(onnx.load(path, load_external_data=False))
        assert stand_in_compiler.main(sdk.root, command) == 0

    monkeypatch.setattr(compiler, "run_compiler", run)
    for name, value in sdk.environ.items():
        monkeypatch.setenv(name, value)
    return seen


@pytest.fixture
def compile_engine(graphs):
    """The stand-in refuses more than ten shapes, so each of these is within that limit."""

    def run(model, keys=None, programs=1, **arguments):
        keys = {"override_qaic_config": dict(compile_only=True, **keys or {})}
        arguments = dict(skip_tokenizer_init=True, additional_config=keys) | arguments
        with pytest.raises(QaicCompilationComplete) as done:
            EngineArgs(model, **arguments).create_engine_config()
        assert len(graphs) == programs
        for graph in graphs:
            assert (graph.ir_version, graph.opset_import[0].version) == (8, 17)
        folders = [done.value.folder, *done.value.others.values()]
        for graph, folder in zip(graphs, folders, strict=True):
            declared = {
                each for own in read_description(folder).spec.passes for each in own.unprecedented
            }
            assert unprecedented(ir.from_proto(graph)) <= declared
        return done.value.folder

    return run


def float32_nodes(folder):
    file = folder / "node_precision.yaml"
    return set(yaml.safe_load(file.read_text())["FP32NodeInstanceNames"] if file.exists() else ())


@pytest.mark.parametrize("mode", ["balanced", "interactivity", "throughput"])
@pytest.mark.parametrize(
    ("keys", "arguments"),
    [
        ({}, {}),
        (SAMPLER, {}),
        ({}, dict(speculative_config=NGRAM)),
        (SAMPLER | dict(mxfp6=True, mxint8=True), dict(enable_lora=True, tensor_parallel_size=4)),
    ],
    ids=["plain", "sampler", "drafts", "everything"],
)
def test_each_mode(mode, keys, arguments, tiny, compile_engine):
    folder = compile_engine(tiny("llama"), keys, performance_mode=mode, **LONG | arguments)
    shapes = json.loads((folder / "specializations.json").read_text())["specializations"]
    assert 3 <= len(shapes) <= 10


@pytest.mark.parametrize("family", FAMILIES)
def test_each_decoder(family, tiny, compile_engine, graphs):
    folder = compile_engine(tiny(family), max_model_len=64, max_num_seqs=2)
    norms = {node.output[0] for node in graphs[0].graph.node if node.op_type == "CustomRMSNorm"}
    assert norms & float32_nodes(folder) == (norms if family in ("gemma3", "gpt-oss") else set())


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gemma3"])
def test_stages(family, tiny, compile_engine):
    keys = dict(prefill_only=True, stages=2, num_devices=2)
    folder = compile_engine(tiny(family), keys, max_model_len=64)
    first, second = json.loads((folder / "partition.json").read_text())["partitions"]
    assert any("/" in name for name in first["nodeList"]) and second["nodeList"]


@pytest.mark.parametrize("task", ["embed", "classify"])
@pytest.mark.parametrize("family", POOLING_FAMILIES)
def test_each_pooling_model(family, task, tiny, compile_engine):
    keys = dict(pooling_method="mean") if task == "embed" else {}
    compile_engine(tiny(family, task), keys, runner="pooling", max_model_len=64)


@pytest.mark.parametrize("method", ["max", "cls", "last"])
def test_each_way_to_pool(method, tiny, compile_engine):
    compile_engine(tiny("bert", "embed"), dict(pooling_method=method), runner="pooling")


@pytest.mark.parametrize("kind", VISION_FAMILIES)
def test_each_vision_model(kind, tmp_path, byte_tokenizer, compile_engine):
    model = make_vision_model(tmp_path / "model", kind, byte_tokenizer)
    sizes = dict(mm_processor_kwargs=dict(max_pixels=128 * 128)) if "qwen" in kind else {}
    compile_engine(model, programs=2, skip_tokenizer_init=False, max_model_len=CONTEXT, **sizes)


def test_a_users_float32_list_is_added_to_a_familys_own(tiny, store, sdk, graphs, tmp_path):
    def nodes(listed):
        options = CompilerOptions(node_precision_info=listed)
        return float32_nodes(
            build(tiny("gemma3"), store, backend=card(sdk, compiler=options)).folder
        )

    file, own = tmp_path / "nodes.yaml", nodes(None)
    file.write_text("FP32NodeInstanceNames: [logits]")
    assert own and nodes(file) >= own | {"logits"} != own
    assert nodes(False) == set()
    file.write_text("FP32NodeInstanceNames: [misspelt]")
    with pytest.raises(ConfigError, match="names 'misspelt'"):
        nodes(file)


def test_a_partition_out_of_order_is_refused_before_the_compiler_runs(
    tiny, store, sdk, graphs, tmp_path
):
    def build_with(**options):
        config = card(sdk, num_devices=2, compiler=CompilerOptions(**options))
        return build(tiny("llama"), store, backend=config).folder

    partition = json.loads((build_with(stages=2) / "partition.json").read_text())
    file = tmp_path / "partition.json"
    file.write_text(json.dumps(partition), encoding="utf-8-sig")
    build_with(mdp_load_partition_config=file)
    partition["partitions"][0]["nodeList"].reverse()
    file.write_text(json.dumps(partition))
    with pytest.raises(CompileError, match="in the graph's order"):
        build_with(mdp_load_partition_config=file)
    assert len(graphs) == 2


def test_the_stand_in_would_refuse_the_graph_with_no_tag(tiny, store, sdk, monkeypatch):
    """So the tests above can fail."""
    monkeypatch.setattr(compiler, "finalise", lambda model, shapes, _: finalise(model, shapes[:1]))
    with pytest.raises(CompileError, match="No input that uniquely identifies specialization"):
        build(tiny("llama"), store, tiny_spec(), card(sdk))
