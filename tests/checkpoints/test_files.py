"""Weights and side files, in folders and on the hub, and the cache keys that follow from them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from tests.checkpoints.edits import configure, flip_a_bit, set_config
from tests.devices import build, checkpoint_of, tiny_spec
from tests.engine.test_disaggregation import role
from tests.families import load_oracle, make_checkpoint
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.checkpoints.lazy import read
from vllm_qaic.errors import CheckpointError, ConfigError
from vllm_qaic.features.kv_transfer.keys import engine_key
from vllm_qaic.program.description import read_description

INDEX = "model.safetensors.index.json"


def rename_shards(folder):
    index = json.loads((folder / INDEX).read_text())
    for file in folder.glob("model-*"):
        file.rename(folder / f"part[{file.name[10]}].safetensors")
    index["weight_map"] = {k: f"part[{v[10]}].safetensors" for k, v in index["weight_map"].items()}
    (folder / INDEX).write_text(json.dumps(index), encoding="utf-8-sig")


def rename_file(folder):
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")


def name_in_config(folder):
    (folder / "model.safetensors").rename(folder / "new.safetensors")
    (folder / "unwanted.safetensors").write_text("older weights")
    set_config(folder, transformers_weights="new.safetensors")


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("shard", "rearrange"),
    [
        ("200KB", rename_shards),
        ("200KB", lambda folder: (folder / INDEX).unlink()),
        ("200KB", lambda folder: (folder / INDEX).rename(folder / f"pytorch_{INDEX}")),
        ("1GB", rename_file),
        ("1GB", name_in_config),
    ],
)
def test_weight_files_may_have_any_name(shard, rearrange, on_hub, hub):
    oracle = load_oracle(make_checkpoint(hub.folder, shard=shard))
    expected = {name: weight.clone() for name, weight in oracle.state_dict().items()}
    rearrange(hub.folder)
    (hub.folder / "consolidated.safetensors").write_text("Mistral's own layout")
    model = hub.name if on_hub else str(hub.folder)
    loaded = Checkpoint.find(model, AutoConfig.from_pretrained(hub.folder)).load().state_dict()
    assert all(torch.equal(read(loaded[name]), weight) for name, weight in expected.items())
    assert not {"consolidated.safetensors", "unwanted.safetensors"} & {*hub.fetched}


@pytest.mark.parametrize("shard", ["1GB", "50KB"])
def test_a_mirror_of_the_hub_serves(shard, hub):
    make_checkpoint(hub.folder, shard=shard)
    (hub.folder / "generation_config.json").unlink()
    hub.mirror = True
    assert configure(hub.name).qaic_plan.main.model.size.layers == 3
    assert {file.name for file in hub.folder.glob("*.safetensors")} <= {*hub.fetched}


def test_two_sets_of_weights_in_a_folder_are_refused(tmp_path):
    for seed in (1, 2):
        make_checkpoint(tmp_path, seed=seed)
        (tmp_path / "model.safetensors").rename(tmp_path / f"epoch-{seed}.safetensors")
    with pytest.raises(CheckpointError, match="both hold"):
        configure(tmp_path)


@pytest.mark.parametrize("name", ["generation_config.json", "model.safetensors"])
def test_a_fault_of_the_hub_is_no_missing_file(name, hub):
    make_checkpoint(hub.folder)
    hub.failing.add(name)
    with pytest.raises(CheckpointError, match="Cannot fetch"):
        configure(hub.name)
    hub.failing.clear()
    assert configure(hub.name).qaic_plan.main.model.size.layers == 3


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_a_file_that_transformers_cannot_read_is_named(name, tmp_path):
    make_checkpoint(tmp_path)
    (tmp_path / name).write_text((tmp_path / name).read_text(), encoding="utf-8-sig")
    with pytest.raises(CheckpointError, match=f"/{name}.*byte-order mark"):
        configure(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"],
)
def test_a_side_file_on_the_hub_is_never_passed_over(name, hub, byte_tokenizer):
    shutil.copytree(byte_tokenizer, make_checkpoint(hub.folder), dirs_exist_ok=True)
    (hub.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    hub.failing.add(name)
    with pytest.raises(CheckpointError, match=f"Cannot fetch {name}"):
        configure(hub.name, skip_tokenizer_init=False)
    hub.failing.clear()
    (hub.folder / name).write_text((hub.folder / name).read_text(), encoding="utf-8-sig")
    for model in (hub.name, hub.folder):
        with pytest.raises(CheckpointError, match=f"/{name}.*byte-order mark"):
            configure(model, skip_tokenizer_init=False)


def test_folders_named_blobs_have_keys_of_their_own(tmp_path, store):
    first, second = (make_checkpoint(tmp_path / f"{n}/blobs", seed=n) for n in (1, 2))
    assert checkpoint_of(first).identity(store) != checkpoint_of(second).identity(store)


def test_a_checkpoint_at_another_path_hits_the_cache(tmp_path, store):
    first = make_checkpoint(tmp_path / "first", vocab_size=4096)
    copy = shutil.copytree(first, tmp_path / "mnt/models", copy_function=shutil.copyfile)
    assert checkpoint_of(first).identity(store) == checkpoint_of(str(copy)).identity(store)
    flip_a_bit(copy / "model.safetensors")
    assert checkpoint_of(first).identity(store) != checkpoint_of(str(copy)).identity(store)


@pytest.mark.parametrize("blob", ["models--a--b/blobs/{}", "blobs/ab/{}"])
def test_a_copy_of_the_hubs_cache_hits_and_a_changed_blob_does_not(blob, tmp_path, store):
    snapshot, blob = Path("models--a--b/snapshots/1"), blob.format("ab" * 32)
    link = Path(
        make_checkpoint(tmp_path / "first" / snapshot, vocab_size=4096), "model.safetensors"
    )
    (tmp_path / "first" / blob).parent.mkdir(parents=True)
    link.rename(tmp_path / "first" / blob)
    link.symlink_to(f"../../../{blob}")
    shutil.copytree(tmp_path / "first", tmp_path / "copy", symlinks=True)

    def key(cache):
        return checkpoint_of(str(tmp_path / cache / snapshot)).identity(store)

    assert key("first") == key("copy")
    flip_a_bit(tmp_path / "copy" / blob)
    assert key("first") != key("copy")


@pytest.fixture(scope="module")
def program(tiny, store, tmp_path_factory):
    folder = build(tiny("llama"), store).folder
    return shutil.copytree(folder, tmp_path_factory.mktemp("ready") / "program")


def ready(folder):
    return dict(additional_config={"override_qaic_config": {"qpc_path": str(folder)}})


@pytest.mark.parametrize("name", ["model.onnx", "model_0.onnx.data", "program.json"])
def test_a_changed_file_of_a_ready_program_is_refused(name, program, tiny, tmp_path):
    copy = shutil.copytree(program, tmp_path / "copy")
    assert configure(tiny("llama"), **ready(copy)).qaic_plan.spec == tiny_spec()
    if name == "program.json":
        (copy / name).write_text(
            (copy / name).read_text().replace('"ctx_len": 64', '"ctx_len": 65')
        )
    else:
        flip_a_bit(copy / name)
    with pytest.raises(ConfigError, match=f"{name} is"):
        configure(tiny("llama"), **ready(copy))


def test_ready_programs_hand_off_only_if_their_weights_are_the_same(program, tiny, store, tmp_path):
    model, other = tiny("llama"), build(make_checkpoint(tmp_path, seed=5), store).folder
    settings = role("kv_consumer") | dict(max_model_len=64)
    config_only = tmp_path / "config-only"
    config_only.mkdir()
    shutil.copy(Path(model, "config.json"), config_only)
    own = engine_key(configure(model, **settings))
    keys = [engine_key(configure(config_only, **settings | ready(p))) for p in (program, other)]
    assert own == keys[0] != keys[1]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@settings(max_examples=4 * settings().max_examples)
@given(st.data())
def test_any_program_json_opens_or_is_refused_by_name(program, tmp_path_factory, data):
    """With no checksum, as the first release wrote it, so that each field is checked."""
    fields = json.loads((program / "program.json").read_text()) | {"files": {}}
    del fields["checksum"], fields["sha256"]
    owner, key = {"": fields}, ""
    root = owner
    while isinstance(inner := owner[key], dict | list) and inner and data.draw(st.integers(0, 4)):
        owner = inner
        key = data.draw(st.sampled_from([*inner] if isinstance(inner, dict) else range(len(inner))))
    owner[key] = data.draw(JSON)
    folder = tmp_path_factory.getbasetemp()
    (folder / "program.json").write_text(json.dumps(root[""]))
    try:
        spec = read_description(folder).spec
    except ConfigError as error:
        assert "program.json" in str(error) or "qpc_path" in str(error)
    else:
        assert min(spec.ctx_len, spec.slots, spec.chunk) >= 1
        assert all(shape.num_logits <= shape.seq_len for shape in spec.shapes)
