"""Adapters give peft's logprobs, however they are mixed, swapped and cached."""

import errno
import fcntl
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest
import safetensors.torch
from vllm import SamplingParams
from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest

from tests.adapters import ATTENTION, adapted_oracle, make_adapter
from tests.devices import CHUNK, backend_for, build_of, card, checkpoint_of, tiny_spec
from tests.engines import ONE_PROCESS, assert_logprobs_match, engine, generate
from tests.families import make_checkpoint, random_tokens
from vllm_qaic.errors import AdapterError
from vllm_qaic.features.lora.snapshots import read_snapshot
from vllm_qaic.features.lora.validator import AdapterValidator
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.signature import Signature, Tensor
from vllm_qaic.models.measure import measure
from vllm_qaic.program import prune
from vllm_qaic.store import is_intact, use_lock

MAX_LORAS = 4
only_sim = pytest.mark.parametrize("backend", ["sim"], indirect=True)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama")


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return [make_adapter(tmp_path_factory.mktemp("adapter"), model, n) for n in range(1, 65)]


@pytest.fixture(scope="module")
def llm(model, backend):
    with engine(model, backend, enable_lora=True, max_loras=MAX_LORAS, max_num_seqs=6) as llm:
        yield llm


@pytest.fixture(scope="module")
def stepped(model):
    """An engine in this process, which takes a step only when it is asked to."""
    with engine(model, ONE_PROCESS, enable_lora=True, max_loras=MAX_LORAS, max_num_seqs=6) as llm:
        yield llm


def check(llm, model, loras, prompts=None):
    prompts = prompts or [random_tokens(1 + 7 * n % (2 * CHUNK), n) for n in range(len(loras))]
    results = generate(llm, prompts, loras=loras, max_tokens=4, logprobs=5)
    for result, lora in zip(results, loras, strict=True):
        assert_logprobs_match(result, adapted_oracle(model, lora))
    return results


def test_adapters_rotate_through_the_lora_indices_in_mixed_batches(llm, model, adapters, backend):
    count = 64 if backend["VLLM_QAIC_BACKEND"] == "sim" else 9
    check(llm, model, [lora for n in range(count) for lora in [adapters[n], None][: 1 + n % 2]])
    check(llm, model, [adapters[0], adapters[1], adapters[0]])


def test_pinned_adapters_stay_and_leave_the_others_an_index(stepped, model, adapters, monkeypatch):
    llm, core = stepped, stepped.llm_engine
    for lora in adapters[:MAX_LORAS]:
        assert core.add_lora(lora)
    assert core.list_loras() >= {1, 2, 3, 4} and all(map(core.pin_lora, (1, 2, 3)))
    with pytest.raises(AdapterError, match="one must stay free"):
        core.pin_lora(4)
    check(llm, model, adapters[10:14])
    with monkeypatch.context() as patch:
        patch.setattr("vllm_qaic.features.lora.manager.read_snapshot", None)
        check(llm, model, adapters[:3])
    assert all(map(core.remove_lora, (1, 2, 3))) and not core.list_loras() & {1, 2, 3}


def test_a_prefix_belongs_to_one_adapters_content(llm, model, tmp_path):
    prompt, lora = [random_tokens(2 * CHUNK + 1, seed=70)], make_adapter(tmp_path, model, 100)

    def cached(lora):
        return check(llm, model, [lora], prompt)[0].num_cached_tokens

    assert [cached(None), cached(lora), cached(lora), cached(None)] == [0, 0, 32, 32]
    before = adapted_oracle(model, lora)
    renewed = LoRARequest(lora.lora_name, 101, make_adapter(tmp_path, model, 101).lora_path)
    # Under its old id, it stays as it was loaded.
    assert_logprobs_match(generate(llm, prompt, loras=[lora], max_tokens=2, logprobs=2)[0], before)
    assert [cached(renewed), cached(renewed)] == [0, 32]


@pytest.mark.parametrize("calls", ["remove add", "remove", "add"])
def test_an_id_that_is_removed_or_added_again_takes_the_new_files(llm, model, tmp_path, calls):
    lora, core = make_adapter(tmp_path, model, 300 + len(calls)), llm.llm_engine
    assert core.add_lora(lora)
    check(llm, model, [lora])
    if "remove" in calls:
        assert core.remove_lora(lora.lora_int_id)
    renewed = make_adapter(tmp_path, model, 320 + len(calls))
    if "add" in calls:
        assert core.add_lora(lora)
    (result,) = generate(llm, [random_tokens(20)], loras=[lora], max_tokens=2, logprobs=5)
    assert_logprobs_match(result, adapted_oracle(model, renewed))


@only_sim
def test_clearing_the_cache_spares_an_adapter_in_use(llm, model, adapters, store):
    check(llm, model, adapters[:1])
    snapshot = Path(llm.llm_engine.vllm_config.qaic_adapters.resolve(adapters[0]))
    item = next(item for item in prune.list_items(store) if item.path == snapshot)
    assert not prune._discard(store, item) and snapshot.is_dir()


@only_sim
def test_a_loaded_adapter_outlives_its_files(llm, model, adapters, tmp_path):
    lora = LoRARequest("copy", 200, str(shutil.copytree(adapters[2].lora_path, tmp_path / "copy")))
    generate(llm, [[5]], loras=[lora], max_tokens=1)
    shutil.rmtree(lora.lora_path)
    (result,) = generate(llm, [[5, 6]], loras=[lora], max_tokens=2, logprobs=2)
    assert_logprobs_match(result, adapted_oracle(model, adapters[2]))


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def spoil(folder):
    file = folder / "adapter_model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({name: t * np.nan for name, t in tensors.items()}, file)


@only_sim
@pytest.mark.parametrize(
    ("settings", "damage", "words"),
    [
        (dict(use_dora=True), None, "DoRA"),
        (dict(modules_to_save=["norm"]), None, "modules_to_save"),
        (dict(r=17), None, "rank 17, above max_lora_rank=16"),
        (dict(target_modules=["embed_tokens"]), None, "embed_tokens"),
        ({}, lambda folder: edit_config(folder, r=3), "has rank 8, and adapter_config.json says 3"),
        ({}, lambda folder: edit_config(folder, lora_alpha="x"), "no rank and alpha"),
        ({}, lambda folder: edit_config(folder, init_lora_weights="pissa"), "pissa"),
        ({}, lambda folder: edit_config(folder, init_lora_weights="astra"), "astra"),
        ({}, lambda folder: edit_config(folder, kasa_config={"beta": 1}), "kasa_config"),
        ({}, lambda folder: edit_config(folder, use_next_years=True), "use_next_years"),
        ({}, lambda folder: (folder / "adapter_model.safetensors").write_text("x"), "damaged"),
        ({}, lambda folder: (folder / "adapter_model.safetensors").unlink(), "safetensors only"),
        ({}, spoil, "NaN"),
        ({}, shutil.rmtree, "no such folder"),
    ],
)
def test_a_bad_adapter_is_refused_by_name(llm, model, tmp_path, settings, damage, words):
    lora = make_adapter(tmp_path, model, 300, **dict(target_modules=ATTENTION) | settings)
    if damage:
        damage(tmp_path)
    with pytest.raises(VLLMValidationError, match=words):
        generate(llm, [[5]], loras=[lora])
    check(llm, model, [None])


def validator_for(model, name):
    return AdapterValidator(name, measure(checkpoint_of(model).config).projections, 16)


def test_an_adapter_for_another_base_model_is_refused(model, tmp_path):
    validator = validator_for(model, "meta-llama/Meta-Llama-3-8B-Instruct")
    wide = make_adapter(tmp_path / "wide", make_checkpoint(tmp_path / "base", hidden_size=96))
    with pytest.raises(AdapterError, match="another base model"):
        validator.validate("wide", wide.lora_path)

    path = make_adapter(tmp_path / "named", model).lora_path
    edit_config(tmp_path / "named", base_model_name_or_path="mistralai/Mistral-7B-v0.1")
    with pytest.raises(AdapterError, match="another base model, mistralai"):
        validator.validate("named", path)
    assert validator.validate("named", path, base_model=validator.model)
    # QLoRA names the quantised copy that it was trained on. This file also has a byte order mark.
    edit_config(tmp_path / "named", base_model_name_or_path="unsloth/llama-3-8b-bnb-4bit")
    file = tmp_path / "named/adapter_config.json"
    file.write_text(file.read_text(), encoding="utf-8-sig")
    assert validator.validate("named", path)


def test_the_home_of_nobody_is_no_folder(model):
    with pytest.raises(AdapterError, match="no such folder"):
        validator_for(model, model).validate("a", "~nouser/x")


@pytest.mark.parametrize("is_waiting", [False, True])
def test_a_damaged_copy_of_an_adapter_is_made_again(stepped, model, adapters, is_waiting):
    lora, llm, core = adapters[20], stepped, stepped.llm_engine
    check(llm, model, [lora])
    snapshot = core.vllm_config.qaic_adapters.validate(lora.lora_name, lora.lora_path)
    check(llm, model, adapters[30 : 30 + MAX_LORAS])
    if is_waiting:
        params = SamplingParams(temperature=0, max_tokens=2, logprobs=5)
        core.add_request("a", {"prompt_token_ids": random_tokens(9)}, params, lora_request=lora)
    Path(snapshot, "matrices.safetensors").write_bytes(b"cut")
    while core.has_unfinished_requests():
        for result in core.step():
            assert_logprobs_match(result, adapted_oracle(model, lora))
    check(llm, model, [lora])


def finish(core):
    """The finished requests, by id."""
    results = {}
    while core.has_unfinished_requests():
        results |= {result.request_id: result for result in core.step() if result.finished}
    return results


@pytest.mark.parametrize("fate", ["touched", "changed", "removed", "disk full"])
def test_an_adapter_that_is_lost_fails_its_own_requests_only(
    stepped, model, adapters, tmp_path, monkeypatch, fate
):
    llm, core, number = stepped, stepped.llm_engine, 400 + len(fate) + ord(fate[0])
    lora, prompt = make_adapter(tmp_path, model, number), random_tokens(40, seed=number)
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)
    oracle, others = adapted_oracle(model, lora), dict(base=None, other=adapters[1])
    for name, used in dict(first=lora, second=lora, **others).items():
        core.add_request(name, {"prompt_token_ids": prompt}, params, lora_request=used)
    validator = core.vllm_config.qaic_adapters
    snapshot = validator.validate(lora.lora_name, lora.lora_path)
    matrices = Path(snapshot, "matrices.safetensors")
    matrices.write_bytes(b"cut")
    with monkeypatch.context() as patch:
        if fate == "touched":
            (tmp_path / "adapter_model.safetensors").touch()
        elif fate == "changed":
            make_adapter(tmp_path, model, number + 6)
        elif fate == "removed":
            shutil.rmtree(tmp_path)
        else:
            full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
            patch.setattr("vllm_qaic.features.lora.snapshots.write_snapshot", full)
        results = finish(core)
    for name, used in others.items():
        assert_logprobs_match(results[name], adapted_oracle(model, used))
    for name in ("first", "second"):
        (output,) = results[name].outputs
        if fate == "touched":
            assert len(output.token_ids) == 4
            assert_logprobs_match(results[name], oracle)
        else:
            assert output.finish_reason == "error" and not output.token_ids
            assert lora.lora_name in output.stop_reason
    if fate == "disk full":
        # With room again it has the same snapshot, and so would match the failed prefix.
        assert check(llm, model, [lora], [prompt])[0].num_cached_tokens == 0
    check(llm, model, adapters[2 : 3 + MAX_LORAS])


def test_a_copy_that_another_process_uses_can_be_made_again(model, adapters):
    names = adapters[0].lora_name, adapters[0].lora_path
    snapshot = Path(validator_for(model, model).validate(*names))
    with open(use_lock(snapshot.parent, snapshot.name).lock_file) as other:
        fcntl.flock(other, fcntl.LOCK_SH)
        shutil.rmtree(snapshot)
        assert validator_for(model, model).validate(*names) == str(snapshot)
    assert is_intact(snapshot, snapshot.name)


def test_the_vendors_list_of_adapters_raises_the_rank(model, tmp_path):
    lora = make_adapter(tmp_path, model, r=24, target_modules=ATTENTION)
    listed = {"lora_modules": [LoRAModulePath(lora.lora_name, lora.lora_path)]}
    settings = dict(enable_lora=True, lora_target_modules=ATTENTION, additional_config=listed)
    with engine(model, **settings) as llm:
        check(llm, model, [lora, None])


def test_a_vendors_program_with_built_in_adapters(model, adapters, exact_sdk, store, tmp_path):
    """It is made from our graph, with constants where ours has retained matrices."""
    spec = tiny_spec(passes=[Adapters(2, 16, (*ATTENTION, "down_proj", "gate_proj", "up_proj"))])
    validator, backend = validator_for(model, model), backend_for(card(exact_sdk), spec)
    snapshots = [None, *(Path(validator.validate("", lora.lora_path)) for lora in adapters[:2])]
    stock, identity = backend.compile, backend.identity() | {"built in": True}

    def compile_with_constants(graph_model, *others):
        graph = graph_model.graph
        states = {
            value.name: value
            for value in graph.inputs
            if value.name.startswith(("lora_a.", "lora_b."))
        }
        tensors = {n: Tensor(v.shape.numpy(), np.dtype(np.float32)) for n, v in states.items()}
        contents = [read_snapshot(folder, Signature.read((), tensors)) for folder in snapshots]
        for output in [value for value in graph.outputs if value.name.startswith("lora_")]:
            graph.outputs.remove(output)
        for name, value in states.items():
            graph.inputs.remove(value)
            value.const_value = ir.tensor(
                np.stack([arrays[name] for arrays in contents]), name=name
            )
            graph.register_initializer(value)
        stock(graph_model, *others)

    backend.compile, backend.identity = compile_with_constants, lambda: identity
    built = build_of(checkpoint_of(model), spec, store).program(backend).folder
    shutil.copy(built / names.PROGRAM_BINARY, tmp_path)
    (tmp_path / "adaptername_to_id.json").write_text('{"adapter 1": 1, "adapter 2": 2}')

    environ = exact_sdk.environ | {"VLLM_QAIC_QPC_PATH": str(tmp_path)}
    with engine(model, environ, enable_lora=True, max_loras=2) as llm:
        # The name picks the adapter, whatever the request's id is.
        check(llm, model, [LoRARequest("adapter 2", 7, adapters[1].lora_path), None, adapters[0]])
        with pytest.raises(VLLMValidationError, match="no adapter 'adapter 3'"):
            generate(llm, [[5]], loras=[adapters[2]])
