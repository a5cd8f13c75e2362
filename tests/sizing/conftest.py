import json

import pytest

from benchmarks.published import EMBEDDERS, MODELS
from tests.cli.conftest import command  # noqa: F401
from vllm_qaic.tools.sizing import estimator
from vllm_qaic.tools.sizing.program_cost import ProgramCost

_COSTS = {}


@pytest.fixture(autouse=True)
def each_model_is_traced_once(monkeypatch):
    def cost(config, spec):
        if (key := (config.to_json_string(), type(spec), spec.task)) not in _COSTS:
            _COSTS[key] = ProgramCost(config, spec)
        return _COSTS[key]

    monkeypatch.setattr(estimator, "ProgramCost", cost)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """Qwen3 8B's config."""
    folder = tmp_path_factory.mktemp("qwen")
    config = MODELS["Qwen3 8B"].to_dict() | dict(architectures=["Qwen3ForCausalLM"])
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def bge(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in EMBEDDERS}
    for name, (config, _) in EMBEDDERS.items():
        config.save_pretrained(folders[name])
    return folders


@pytest.fixture
def plan(command):  # noqa: F811
    def plan(model, *flags, code=0):
        result = command("plan", model, "--json", "--card=ultra", *flags)
        assert result.code == code, result.err
        return result.json

    return plan
