import pytest
import vllm.envs

from vllm_qaic import envs
from vllm_qaic.errors import ConfigError


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("VLLM_QAIC_COMPILER_ARGS", "ols=2 time-passes", "ols=2 time-passes"),
        ("VLLM_QAIC_DFS_EN", "0", False),
        ("VLLM_QAIC_MAX_CPU_THREADS", "3", 3),
        ("VLLM_QAIC_MOS", "-1", -1),
        ("VLLM_QAIC_NUM_CORES", "14", 14),
        ("VLLM_QAIC_QPC_PATH", "not/built/yet", "not/built/yet"),
        ("VLLM_TORCH_QAIC_PROFILER_DIR", "traces", "traces"),
    ],
)
def test_a_variable_is_read_at_each_use(name, text, value, monkeypatch):
    for given, expected in ((text, value), ("", None)):
        monkeypatch.setenv(name, given)
        assert getattr(envs, name) == expected
    monkeypatch.delenv(name)
    assert getattr(envs, name) is None
    assert name in dir(envs)


def test_vllms_names_are_there_and_no_others(monkeypatch):
    monkeypatch.setitem(vllm.envs.environment_variables, "VLLM_LATER", lambda: 7)
    assert envs.VLLM_LATER == 7
    assert envs.VLLM_CACHE_ROOT == vllm.envs.VLLM_CACHE_ROOT
    assert set(dir(vllm.envs)) < set(dir(envs))
    with pytest.raises(AttributeError, match=r"vllm_qaic\.envs.*VLLM_QAIC_CORES"):
        _ = envs.VLLM_QAIC_CORES


def test_a_bad_value_is_named(monkeypatch):
    monkeypatch.setenv("VLLM_QAIC_NUM_CORES", "many")
    with pytest.raises(ConfigError, match="VLLM_QAIC_NUM_CORES is 'many'"):
        _ = envs.VLLM_QAIC_NUM_CORES
