import dataclasses
import json
import pickle
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_qaic.config import QaicConfig, parse_config, tables
from vllm_qaic.errors import ConfigError, UnsupportedError

# A parser is quick, so it gets more examples than the profile gives.
seeded = settings(max_examples=6 * settings().max_examples)


def parse(additional=None, quantization=None, kv_cache_dtype="auto", **environ):
    return parse_config(
        additional, quantization=quantization, kv_cache_dtype=kv_cache_dtype, environ=environ
    )


def override(**keys):
    return {"override_qaic_config": keys}


def parse_one(name, value):
    if name.isupper():
        return parse(**{name: value})
    return parse({name: value} if name in tables.TOP_KEYS else override(**{name: value}))


@pytest.mark.parametrize("nothing", [None, {}, "", {"override_qaic_config": None}])
def test_defaults(nothing):
    config = parse(nothing, QAIC_VISIBLE_DEVICES="", PATH="/bin")
    assert config == QaicConfig()
    assert (config.device.backend, config.device.run_timeout_s) == ("auto", 300)
    assert config.compiler.depth_first and not config.formats.mxfp6 and not config.formats.mxint8_kv


def test_config_is_frozen_and_picklable():
    config = parse(override(device_group=[0, 1], compiler_args="ols=2"), QEFF_HOME="/x")
    assert {pickle.loads(pickle.dumps(config))} == {config}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.compiler.mos = 1


@pytest.mark.parametrize(
    ("names", "value", "field", "expected"),
    [
        ("device_id device_ids QAIC_VISIBLE_DEVICES", "0..3", "device_group", (0, 1, 2, 3)),
        ("device_group", "[3, 1]", "device_group", (3, 1)),
        ("device_group", "0-1,4", "device_group", (0, 1, 4)),
        ("device_group", 0, "device_group", (0,)),
        ("device_group", [4, "5"], "num_devices", 2),
        ("num_devices", "4", "num_devices", 4),
        ("num_cores aic_num_cores VLLM_QAIC_NUM_CORES", "8", "num_cores", 8),
        ("mxfp6 mxfp6_en mxfp6_matmul", "MXFP6", "mxfp6", True),
        ("mxint8 mxint8_en mxint8_kv_cache", "mxint8", "mxint8_kv", True),
        ("dfs aic_enable_depth_first VLLM_QAIC_DFS_EN", "no", "depth_first", False),
        ("mos VLLM_QAIC_MOS", "2", "mos", 2),
        ("mos", -1, "mos", None),
        ("mdts_mos", 1, "mdts_mos", 1),
        ("prefill_seq_len", "128", "prefill_seq_len", 128),
        ("ctx_len", 256, "ctx_len", 256),
        ("batch_size", 1, "batch_size", 1),
        ("full_batch_size", 4, "full_batch_size", 4),
        ("qpc_path VLLM_QAIC_QPC_PATH", "/My/Qpc/programqpc.bin", "qpc_path", Path("/My/Qpc")),
        ("compile_only", "", "compile_only", True),
        ("node_precision_info", __file__, "node_precision_info", Path(__file__)),
        ("node_precision_info", "0", "node_precision_info", False),
        ("node_precision_info", True, "node_precision_info", None),
        ("aic_pmu_recipe", "AxiRd", "extra_args", (("aic-pmu-recipe", "AxiRd"),)),
        ("allow-mxint8-mdp-io", True, "extra_args", (("allow-mxint8-mdp-io", None),)),
        ("split_model_io", False, "extra_args", ()),
        ("VLLM_QAIC_BACKEND", " Sim", "backend", "sim"),
        ("VLLM_QAIC_SDK_DIR", "/Sdk", "sdk_dir", Path("/Sdk")),
        ("VLLM_QAIC_MAX_CPU_THREADS", "2", "max_cpu_threads", 2),
        ("VLLM_QAIC_PREFILL_QUEUE_LEN", "3", "prefill_queue_len", 3),
        ("VLLM_QAIC_ASYNC_SCHEDULING_EXEC_TIMEOUT", "1.5", "run_timeout_s", 1.5),
        ("VLLM_QAIC_ENABLE_LRT_DEBUG", "1", "runtime_debug", True),
    ],
)
def test_setting(names, value, field, expected):
    for name in names.split():
        assert parse_one(name, value).value(field) == expected


@pytest.mark.parametrize("off", [False, 0, "0", "no", " False ", "off"])
def test_override_switches_off_what_engine_arguments_switch_on(off):
    on = parse(None, "mxfp6", "fp8")
    assert on.formats.mxfp6 and on.formats.mxint8_kv
    assert parse(override(mxfp6=off, mxint8=off), "mxfp6", "mxint8") == QaicConfig()


def test_precedence():
    additional = {"device_group": [0], **override(device_ids=[1, 2], num_devices=2, mos=2)}
    assert parse(additional).chips.device_group == (1, 2)
    config = parse(additional, QAIC_VISIBLE_DEVICES="7", VLLM_QAIC_MOS="-1")
    assert (config.chips.device_group, config.chips.num_devices, config.compiler.mos) == (
        (7,),
        1,
        None,
    )


def test_compiler_args_set_keys_and_pass_the_rest_on():
    config = parse(
        override(compiler_args="-aic-num-cores=4|mxfp6 ols=1 Stats_Dir=/A=b time-passes vv"),
        VLLM_QAIC_COMPILER_ARGS="ols=2 vv=false",
    )
    assert config.formats.mxfp6 and config.compiler.num_cores == 4
    assert config.compiler.extra_args == (
        ("Stats-Dir", "/A=b"),
        ("ols", "2"),
        ("time-passes", None),
    )


@pytest.mark.parametrize(
    ("additional", "message"),
    [
        (override(num_core=8), "Did you mean 'num_cores'"),
        (override(compiler_args="num_core=8"), "Did you mean 'num_cores'"),
        ({"overide_qaic_config": {}}, "Did you mean 'override_qaic_config'"),
        ({"num_core": 8}, "Did you mean 'num_cores', in additional_config"),
        ({"num_cores": 8}, "belongs in additional_config.'override_qaic_config'"),
        (override(lora_modules=[]), "belongs at the top level"),
        (override(quantization="mxfp6"), "belongs among the engine arguments"),
        (override(backend="sim"), "VLLM_QAIC_BACKEND"),
        (override(time_passes=True), "compiler_args"),
        (override(num_cores=8, aic_num_cores=4), "num_cores .8. and aic_num_cores .4.*disagree"),
        (override(dfs=False, compiler_args="dfs"), "disagree"),
        ({"device_group": [0], **override(num_devices=2)}, "num_devices is 2"),
        ("{not json", "JSON"),
        ("[1]", "must be a dict"),
    ],
)
def test_refusal_says_what_to_do(additional, message):
    with pytest.raises(ConfigError, match=message):
        parse(additional)


@pytest.mark.parametrize(
    ("name", "bad_values"),
    [
        ("num_cores", [0, 17, True, 1.5, "many", "9" * 5000]),
        ("device_group", [[], [0, 0], -1, "3..0", "0..9999", "a", True, [1.5], range(10**12)]),
        ("mxfp6", ["maybe", 2, "mxint8"]),
        ("node_precision_info", [2, "/no/such/file", "x" * 5000]),
        ("compiler_args", [["ols=1"], "=1", "ols="]),
        ("VLLM_QAIC_BACKEND", ["gpu"]),
        ("VLLM_QAIC_ASYNC_SCHEDULING_EXEC_TIMEOUT", ["0", "nan", "inf", "soon"]),
    ],
)
def test_bad_value_is_refused_by_name(name, bad_values):
    for value in bad_values:
        with pytest.raises(ConfigError, match=f"^{name} is "):
            parse_one(name, value)


def test_unknown_variables():
    with pytest.raises(ConfigError, match="Did you mean VLLM_QAIC_NUM_CORES"):
        parse(VLLM_QAIC_NUM_CORE="8")
    injected = ["PORT", "SERVICE_HOST", "SERVICE_PORT", "PORT_80_TCP", "PORT_80_TCP_ADDR"]
    assert len(parse(**{f"VLLM_QAIC_{name}": "1" for name in injected}).notes) == len(injected)


def test_other_number_formats_are_unsupported():
    with pytest.raises(UnsupportedError, match="quantization='gguf'"):
        parse(quantization="gguf")
    with pytest.raises(UnsupportedError, match="kv_cache_dtype='fp8_e5m2'"):
        parse(kv_cache_dtype="fp8_e5m2")


@pytest.mark.parametrize("row", tables.UNSUPPORTED, ids=lambda row: row.feature)
def test_unbuilt_feature_is_refused_by_name(row):
    for name in row.names.split():
        with pytest.raises(UnsupportedError) as refusal:
            parse_one(name, "2")
        assert name in str(refusal.value) and row.feature in str(refusal.value)


def test_unbuilt_feature_may_be_switched_off():
    off = override(stages=1, continuous_batching=True, io_encrypt=None)
    assert parse({"lora_modules": [], **off}) == QaicConfig()


def test_a_draft_has_its_own_settings_and_never_the_targets_program():
    def settings(role, given, **environ):
        formats = dict(quantization=None, kv_cache_dtype="auto")
        return parse_config(given, **formats, environ=environ, role=role)

    shared = override(num_cores=8, mos=2, qpc_path="/target")
    assert settings("draft", shared).compiler.num_cores == 8
    assert settings("draft", shared, VLLM_QAIC_QPC_PATH="/target").program.qpc_path is None
    own = settings("draft", shared | {"draft_override_qaic_config": {"num_cores": 6}})
    assert (own.compiler.num_cores, own.compiler.mos) == (6, None)
    variables = dict(VLLM_QAIC_SPEC_DRAFT_QID="0", VLLM_QAIC_SPEC_TARGET_QID="1,2")
    variables |= dict(VLLM_QAIC_SPEC_DRAFT_KV_COMPRESSION="1", QAIC_VISIBLE_DEVICES="3")
    draft, target = (settings(role, None, **variables) for role in ("draft", "target"))
    assert (draft.chips.device_group, draft.formats.mxint8_kv) == ((0,), True)
    assert (target.chips.device_group, target.formats.mxint8_kv) == ((1, 2), False)
    with pytest.raises(ConfigError, match="no speculative_config"):
        settings(None, None, **variables)


def test_settings_without_effect_leave_notes():
    notes = parse(override(aic_return_pdfs=True), QEFF_HOME="/x").notes
    assert [note.split()[0] for note in notes] == ["aic_return_pdfs", "QEFF_HOME"]


def test_every_name_is_documented():
    docs = (Path(__file__).parents[1] / "docs").glob("*.md")
    page = "".join(file.read_text(encoding="utf-8") for file in docs)
    names = [name for name in tables.ROWS if not name.startswith("VLLM_QAIC_SPEC_")]
    assert [name for name in names if f"`{name}`" not in page] == []


@seeded
@given(st.lists(st.integers(0, 1023), min_size=1, max_size=64, unique=True), st.data())
def test_every_spelling_gives_the_same_devices(ids, data):
    key = data.draw(st.sampled_from(["device_group", " Device-IDs ", "DEVICE_ID"]))
    value = data.draw(st.sampled_from([ids, str(ids), *(s.join(map(str, ids)) for s in ", ;")]))
    encode = data.draw(st.sampled_from([dict, json.dumps, repr]))
    assert parse(encode(override(**{key: value}))).chips.device_group == tuple(ids)


@seeded
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
        max_leaves=4,
    )
)
def test_any_value_gives_a_hashable_config_or_a_config_error(value):
    for name in (*tables.TOP_KEYS, *tables.OVERRIDE_KEYS, *tables.VARIABLES):
        with suppress(ConfigError):
            config = parse_one(name, str(value) if name.isupper() else value)
            assert config in {config}
