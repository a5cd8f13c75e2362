import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


def test_the_dockerfile_passes_its_linter():
    subprocess.run(
        [Path(sys.executable).with_name("hadolint"), ROOT / "deploy/Dockerfile"], check=True
    )


def test_the_image_has_the_release_that_the_tests_cover():
    versions = (ROOT / "deploy/versions.env").read_text()
    assert f"VLLM_VERSION={version('vllm')}" in versions


def test_the_service_names_the_runtime_and_asks_for_a_card():
    service, runtime = (
        yaml.safe_load(f.read_bytes()) for f in sorted(ROOT.glob("deploy/kserve/*"))
    )
    model = service["spec"]["predictor"]["model"]
    assert model["runtime"] == runtime["metadata"]["name"]
    assert model["modelFormat"]["name"] == runtime["spec"]["supportedModelFormats"][0]["name"]
    assert "qualcomm.com/qaic" in model["resources"]["limits"]


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        (["a b; c", "--seed=1"], {}, ["a b; c", "--seed=1"]),
        (["serve"], {"SM_VLLM_ENABLE_LORA": "true"}, ["/opt/ml/model", "--enable-lora"]),
        (
            ["serve"],
            {"SM_VLLM_MODEL": "m", "SM_VLLM_HF_OVERRIDES": '{"a": 1}'},
            ["m", '--hf-overrides={"a": 1}'],
        ),
    ],
)
def test_the_entry_script_makes_flags(arguments, variables, expected, tmp_path):
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    environ = variables | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    given = subprocess.check_output([ROOT / "deploy/entry.sh", *arguments], env=environ, text=True)
    assert given.splitlines() == [
        "serve",
        expected[0],
        "--host=0.0.0.0",
        "--port=8080",
        *expected[1:],
    ]
