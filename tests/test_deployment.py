import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.releases import PINNED, needs_the_pinned_release

ROOT = Path(__file__).parents[1]


def test_the_dockerfile_passes_its_linter():
    needs_the_pinned_release("only its environment has hadolint, and the image has only it")
    subprocess.run(
        [Path(sys.executable).with_name("hadolint"), ROOT / "deploy/Dockerfile"], check=True
    )


def test_the_image_has_the_release_that_the_tests_cover():
    versions = (ROOT / "deploy/versions.env").read_text()
    assert f"VLLM_VERSION={PINNED}\n" in versions


def test_the_service_names_the_runtime_and_asks_for_a_chip():
    service, runtime = (
        yaml.safe_load(f.read_bytes()) for f in sorted(ROOT.glob("deploy/kserve/*"))
    )
    model = service["spec"]["predictor"]["model"]
    assert model["runtime"] == runtime["metadata"]["name"]
    assert model["modelFormat"]["name"] == runtime["spec"]["supportedModelFormats"][0]["name"]
    assert "qualcomm.com/qaic" in model["resources"]["limits"]


def test_the_service_scales_on_slots_and_outlasts_a_compile():
    service, runtime = (
        yaml.safe_load(f.read_bytes()) for f in sorted(ROOT.glob("deploy/kserve/*"))
    )
    notes, (container,) = service["metadata"]["annotations"], runtime["spec"]["containers"]
    # Knative's defaults would refuse the pod's securityContext, and KEDA needs this mode.
    assert notes["serving.kserve.io/deploymentMode"] == "Standard"
    (metric,) = service["spec"]["predictor"]["autoScaling"]["metrics"]
    assert "100 * sum(qaic:slot_usage_perc" in metric["external"]["metric"]["query"]
    assert 0 < int(metric["external"]["target"]["value"]) < 100
    probe = container["startupProbe"]
    longest = probe["failureThreshold"] * (probe["periodSeconds"] + probe.get("timeoutSeconds", 1))
    assert int(notes["serving.knative.dev/progress-deadline"].removesuffix("s")) > longest
    assert container["readinessProbe"] == container["livenessProbe"]


def test_the_image_and_its_pod_have_what_the_runtime_needs_to_open_a_chip():
    service, runtime = (
        yaml.safe_load(f.read_bytes()) for f in sorted(ROOT.glob("deploy/kserve/*"))
    )
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    (group,) = service["spec"]["predictor"]["securityContext"]["supplementalGroups"]
    assert f"ARG QAIC_GID={group}\n" in dockerfile
    assert {"libpci3", "libudev1", "groupadd"} <= {*dockerfile.split()}
    (mount,), (volume,) = (
        runtime["spec"]["containers"][0]["volumeMounts"],
        runtime["spec"]["volumes"],
    )
    assert mount == {"name": volume["name"], "mountPath": "/dev/shm"}
    assert volume["emptyDir"] == {"medium": "Memory", "sizeLimit": "2Gi"}


def test_a_mounted_model_beats_the_hubs_unless_the_folder_is_empty(tmp_path):
    choose = runpy.run_path(str(ROOT / "deploy/sagemaker_entry.py"))["choose_model"]
    assert choose({"HF_MODEL_ID": "org/m"}, tmp_path) == "org/m"
    (tmp_path / "config.json").touch()
    assert choose({"HF_MODEL_ID": "org/m"}, tmp_path) == str(tmp_path)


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
        (["serve"], {"HF_MODEL_ID": "org/m", "SM_VLLM_MODEL": ""}, ["org/m"]),
        (["serve", "--seed=1"], {"HF_MODEL_ID": "org/m", "SM_VLLM_MODEL": "m"}, ["m", "--seed=1"]),
        (["serve", "m"], {"SM_VLLM_A": " TRUE", "SM_VLLM_B": ""}, ["m", "--a", "--b"]),
        (["serve", "m"], {"SM_VLLM_A": "FALSE", "SM_VLLM_A_B": "false"}, ["m", "--no-a-b"]),
        (["serve", "m"], {"SM_VLLM_A": '["x y", 2]', "SM_VLLM_B": "[]"}, ["m", "--a", "x y", "2"]),
        (["serve", "m"], {"SM_VLLM_A": '{"b": 1} {"c": 2}'}, ["m", "--a", '{"b": 1}', '{"c": 2}']),
        (
            ["serve", "m"],
            {"SM_VLLM_A": "{% a %}", "SM_VLLM_B": "1 2"},
            ["m", "--a={% a %}", "--b=1 2"],
        ),
        (["serve", "m"], {"SM_VLLM_ALLOWED_ORIGINS": '["*"]'}, ["m", '--allowed-origins=["*"]']),
    ],
)
def test_the_entry_script_makes_flags(arguments, variables, expected, tmp_path):
    (tmp_path / "vllm").write_text(
        '#!/bin/sh\n[ "$2" = --help=all ] && echo "--a, --a-b, --no-a-b"\nprintf "%s\\n" "$@"\n'
    )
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
