"""The card back end over the stand-in SDK: its commands, its choice of chips, and its failures."""

import gc
import json
import time

import numpy as np
import pytest
import yaml

from tests import stand_in
from tests.devices import backend_for, build, card, config_of, feed, open_device, tiny_spec
from tests.families import TOLERANCE, load_oracle, oracle_logprobs, random_tokens
from vllm_qaic.backends import select_backend
from vllm_qaic.backends.card.chips import idle_chips, parse_chips
from vllm_qaic.backends.protocol import Transfer
from vllm_qaic.config import parse_config
from vllm_qaic.errors import CompileError, ConfigError, DeviceError
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.store import Store

TOKENS = random_tokens(20)


@pytest.fixture
def model(tiny):
    return tiny("llama")


def configured(sdk, **overrides):
    return parse_config(
        {"override_qaic_config": overrides},
        quantization=None,
        kv_cache_dtype="auto",
        environ=sdk.environ,
    )


def test_every_option_reaches_the_compiler(sdk, model, store, tmp_path):
    nodes = tmp_path / "my nodes; $(x).yaml"
    nodes.write_text("FP32NodeInstanceNames: [logits]", encoding="utf-8-sig")
    config = configured(
        sdk,
        device_group=[3, 1],
        num_cores=8,
        mos=1,
        mdts_mos=2,
        dfs="no",
        node_precision_info=str(nodes),
        allow_mxint8_mdp_io=True,
        compiler_args="ols=2",
    )
    spec = tiny_spec(mxfp6=True, mxint8_kv=True)
    folder = build(model, store, spec, config).folder
    (command,) = sdk.compiles()
    assert {
        *("-aic-hw", "-aic-hw-version=ai100", "-convert-to-fp16", "-retained-state"),
        *("-mxfp6-matmul", "-aic-num-cores=8", "-mos=1", "-mdts-mos=2", "-ols=2"),
        "-allow-mxint8-mdp-io",
    } <= set(command)
    assert "-aic-enable-depth-first" not in command
    assert any(word.startswith("-node-precision-info=") for word in command)
    assert (folder / "node_precision.yaml").read_text() == "FP32NodeInstanceNames:\n- logits\n"
    custom_io = yaml.safe_load((folder / "custom_io.yaml").read_text())
    assert [entry["Precision"] for entry in custom_io] == ["mxint8"] * 12
    (partition,) = json.loads((folder / "partition.json").read_text())["partitions"]
    assert partition["devices"] == [{"deviceId": n, "numCores": 8} for n in (0, 1)]

    device = open_device(model, store, spec, config)
    assert sdk.held() == {1, 3} and len(sdk.compiles()) == 1
    device.close()
    nodes.write_text("FP32NodeInstanceNames: []")
    assert build(model, store, spec, config).compiled


def test_an_sdk_before_qaic_compile_works(tmp_path, model, store):
    sdk = stand_in.install(tmp_path, "1.21.2")
    with sdk.activate():
        logprobs = feed(open_device(model, store, backend=card(sdk)), [(0, 0, TOKENS)])
    expected = oracle_logprobs(load_oracle(model), TOKENS)[-1:]
    np.testing.assert_allclose(logprobs, expected, atol=TOLERANCE)


def test_auto_never_falls_back_from_an_installed_sdk(sdk, tmp_path):
    with pytest.raises(ConfigError, match="there is no SDK in"):
        select_backend(config_of(sdk_dir=tmp_path / "absent"))
    assert select_backend(config_of(sdk_dir=sdk.root)).name == "card"
    with sdk.fault("not_ready"):
        with pytest.raises(DeviceError, match=r"QID 0 \(Error\).*group `qaic`"):
            select_backend(config_of(sdk_dir=sdk.root))
        assert select_backend(config_of(sdk_dir=sdk.root, compile_only=True)).name == "card"


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        (dict(device_group=[7]), DeviceError, "names QID 7"),
        (dict(num_devices=5), DeviceError, "5 idle chips"),
        (dict(compiler_args="aic-binary-dir=/x"), ConfigError, "the plugin sets"),
    ],
)
def test_a_setting_that_the_host_cannot_meet_is_named(sdk, overrides, error, message):
    with pytest.raises(error, match=message):
        select_backend(configured(sdk, **overrides))


def test_a_program_is_built_for_the_hosts_chips_even_while_they_are_busy(tmp_path):
    sdk = stand_in.install(tmp_path, chips=1, cores=14)
    with sdk.fault("occupied", chips=[0]):
        assert select_backend(card(sdk, compile_only=True)).target.cores == 14


def test_a_missing_or_old_sdk_is_named(tmp_path):
    config = config_of(backend="card", sdk_dir=tmp_path)
    with pytest.raises(ConfigError, match="VLLM_QAIC_SDK_DIR"):
        select_backend(config)
    (tmp_path / "versions").mkdir()
    (tmp_path / "versions/apps.xml").write_text("<v><base_version>1.19.8</base_version></v>")
    with pytest.raises(ConfigError, match=r"is 1\.19\.8"):
        select_backend(config)


def test_chips_of_one_board_are_preferred():
    report = "".join(
        f"QID {qid}\r\n\tStatus:Ready\r\n\tDevice Capabilities: MDP+\r\n\tNsp Total:16\r\n"
        f"\tNsp Free:{free}\r\n\tBoard serial:{board}\r\n"
        for qid, (board, free) in enumerate([("A", 16), ("A", 8), ("B", 16), ("B", 16)])
    )
    chosen = {n: [chip.id for chip in idle_chips(parse_chips(report), n)] for n in (1, 2, 3)}
    assert chosen == {1: [0], 2: [2, 3], 3: [0, 2, 3]}


def test_idle_chips_are_picked_and_given_back(sdk, model, store):
    with sdk.fault("occupied", chips=[0]):
        first, second = (open_device(model, store, backend=card(sdk)) for _ in range(2))
    assert sdk.held() == {1, 2}
    first.close()
    del second
    gc.collect()
    assert sdk.held() == set()


def test_a_chip_that_turns_out_busy_is_passed_over_unless_it_was_named(sdk, model, store):
    with sdk.fault("busy", chips=[0]):
        device = open_device(model, store, backend=card(sdk))
        assert sdk.held() == {1}
        device.close()
        with pytest.raises(DeviceError, match=r"QID 0 .*busy"):
            open_device(model, store, backend=card(sdk, device_group=(0,)))
    assert sdk.held() == set()


def test_a_failed_compile_shows_the_command_and_caches_nothing(sdk, model, tmp_path):
    spec, store = tiny_spec(), Store(tmp_path / "cache")
    with sdk.fault("compile_fails"), pytest.raises(CompileError) as failure:
        build(model, store, spec, card(sdk))
    summary, command, _, words = str(failure.value).split("\n", 3)
    assert "SDK 1.22.8 ended with code 255" in summary and "qaic-compile -aic-hw" in command
    assert "(nothing)" not in words
    assert list(store.root.glob("*/.staging/*")) == []
    assert build(model, store, spec, card(sdk)).compiled


def test_no_device_memory_holds_no_chip(sdk, model, store):
    with sdk.fault("no_memory"), pytest.raises(DeviceError, match="too little free memory"):
        open_device(model, store, backend=card(sdk))
    assert sdk.held() == set()


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        ("timeout", {}, "timed out"),
        ("hang", {}, "timed out"),
        ("device_lost", dict(after_runs=1), "gone|has failed"),
    ],
)
def test_a_fault_in_mid_run_is_an_error_and_frees_the_chip(
    sdk, model, store, fault, options, message
):
    device = open_device(model, store, backend=card(sdk, run_timeout_s=0.5))
    with sdk.fault(fault, **options), pytest.raises(DeviceError, match=message):
        feed(device, [(0, 0, random_tokens(60))])
    # A runtime that hangs gives its ExecObj back only when the fault ends.
    for _ in range(100 if fault == "hang" else 0):
        time.sleep(0.05 if sdk.held() else 0)
    assert sdk.held() == set()
    with pytest.raises(DeviceError, match=message):
        device.check_health()


def test_the_health_check_sees_a_chip_lost_while_idle(sdk, model, store):
    device = open_device(model, store, backend=card(sdk))
    device.check_health()
    with sdk.fault("device_lost", after_runs=0), pytest.raises(DeviceError, match="look at"):
        device.check_health()
    device.close()


def test_transfers_ride_with_the_runs_beside_them(sdk, model, store):
    device = open_device(model, store, backend=card(sdk))
    held = {
        n: np.zeros((t.shape[1], 8, t.shape[3]), t.dtype)
        for n, t in device.signature.states.items()
    }
    rows = [Row(0, 0, TOKENS[:12], True), Row(1, 8, TOKENS[8:12], True)]
    (first, second), _ = pack_rows(rows, device.spec)
    sdk.configure(log_runs=True)
    before = len(sdk.events())
    logits = device.run([first, Transfer(0, 0, held, False), Transfer(1, 0, held, True), second])
    assert len(sdk.events()) - before == 2
    np.testing.assert_allclose(*logits, atol=0.01)
    device.close()


def test_a_program_with_other_shapes_is_refused(sdk, model, store):
    folder = build(model, store, backend=card(sdk)).folder
    with pytest.raises(DeviceError, match="the engine expects"):
        backend_for(card(sdk), tiny_spec()).load(folder, tiny_spec(slots=2))
    assert sdk.held() == set()
