"""The Helm chart, by the real helm and Kubernetes' schemas. No cluster runs it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from vllm_qaic.tools.proxy.arguments import engine_of, parse_server
from vllm_qaic.tools.sizing.search import search

CHART = Path(__file__).parents[2] / "deploy/helm"
HELM = shutil.which("helm") or shutil.which("helm", path=Path(sys.executable).parent)
# These have their schemas in their operators.
CUSTOM = {"ScaledObject", "PodMonitor", "PrometheusRule"}

pytestmark = pytest.mark.skipif(not HELM, reason="needs helm, or micromamba to install it")


def render(values):
    """The objects by their kinds."""
    command = [HELM, "template", "rag", CHART, "--kube-version=1.30.0", "--values=-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    kinds = {}
    for own in filter(None, yaml.safe_load_all(done.stdout)):
        kinds.setdefault(own["kind"], []).append(own)
        if own["kind"] not in CUSTOM:
            kubernetes_validate.validate(own, kubernetes_validate.latest_version(), strict=True)
    return kinds


def containers(workload):
    pod = workload["spec"]["template"]["spec"]
    return {own["name"]: own for own in (*(pod.get("initContainers") or ()), *pod["containers"])}


def test_the_job_writes_the_folder_that_the_server_waits_for(tmp_path):
    hostile = '--chat-template=$(HOME) `id` "a": {{ b }}\n- c'
    kinds = render(dict(model="o/m; id", server=dict(chips=4, args=["--seed", 10**7, hostile])))
    (job,), (deployment,) = kinds["Job"], kinds["Deployment"]
    build, pod = containers(job)["compile"], containers(deployment)
    folder = build["args"][0]
    assert pod["wait-for-programs"]["args"] == [folder] == pod["server"]["args"][:1]
    assert pod["server"]["resources"]["limits"] == {"qualcomm.com/qaic": 4}
    assert "limits" not in build["resources"]
    spec = deployment["spec"]["template"]["spec"]
    assert "--shutdown-timeout=120" in pod["server"]["args"]
    assert spec["terminationGracePeriodSeconds"] > 120 + 5

    (tmp_path / "vllm-qaic").write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
    (tmp_path / "vllm-qaic").chmod(0o755)
    words = [*build["command"], *(word.replace("$$", "$") for word in build["args"])]
    given = subprocess.check_output(words, env={"PATH": f"{tmp_path}:/bin"}, text=True)
    flags = ["--card", "pro", "--tensor-parallel-size=4", "--seed", "10000000", hostile]
    assert given.split("\0") == ["compile", "o/m; id", *flags, "-o", folder, ""]
    (other,) = render(dict(model="o/m; id", server=dict(chips=2)))["Job"]
    assert (
        other["metadata"] != job["metadata"] and containers(other)["compile"]["args"][0] != folder
    )


def test_every_part_renders():
    parts = dict(podMonitor=True, alerts=True, dashboard=True)
    on = dict(enabled=True)
    mount = dict(name="weights", mountPath="/m")
    values = dict(volumes=[dict(name="weights", emptyDir={})], volumeMounts=[mount], env=dict(A=1))
    kinds = render(values | dict(model="m", producer=on, autoscaling=on, monitoring=parts))
    assert mount in containers(kinds["Job"][0])["compile"]["volumeMounts"]
    assert kinds.keys() >= CUSTOM and len(kinds["Job"]) == 2
    (deployment,) = kinds["Deployment"]
    pod = containers(deployment)
    assert "replicas" not in deployment["spec"]
    for name, role in dict(server="kv_consumer", producer="kv_producer").items():
        assert parse_server(pod[name]["args"]).kv_transfer_config.kv_role == role
        assert mount in pod[name]["volumeMounts"]
    scraped = {own["port"] for own in kinds["PodMonitor"][0]["spec"]["podMetricsEndpoints"]}
    assert scraped == {pod[name]["ports"][0]["name"] for name in ("server", "producer")}
    assert kinds["PrometheusRule"][0]["spec"] == yaml.safe_load(
        (CHART / "monitoring/alerts.yaml").read_text()
    )
    query = kinds["ScaledObject"][0]["spec"]["triggers"][0]["metadata"]["query"]
    rule = json.dumps(dict(groups=[dict(name="a", rules=[dict(record="a", expr=query)])]))
    subprocess.run(["promtool", "check", "rules", "/dev/stdin"], input=rule, text=True, check=True)
    assert render(dict(model="m", compile=dict(enabled=False))).keys() == {"Deployment", "Service"}
    subprocess.run([HELM, "lint", "--strict", CHART, "--set=model=m"], check=True)


@pytest.mark.parametrize(
    "values", [{}, dict(model="m", server=dict(chip=4))], ids=["model", "chip"]
)
def test_a_bad_value_is_named(values, request):
    with pytest.raises(ValueError, match=request.node.callspec.id):
        render(values)


@pytest.mark.parametrize("has_producers", [False, True])
def test_the_searchs_values_give_its_setting(plan, qwen, tmp_path, monkeypatch, has_producers):
    monkeypatch.setattr("vllm_qaic.tools.sizing.estimator._STEPS", 0)
    monkeypatch.setattr(search, "_REPLAYS", 2)
    groups = search.Screen.groups
    monkeypatch.setattr(
        search.Screen,
        "groups",
        lambda self: [own for own in groups(self) if len(own[0]) == 1 + has_producers],
    )
    traffic = ("--input-len=200", "--output-len=30", "--requests-per-s=90", "-tp=2")
    flags = ("--skip-tokenizer-init", "--helm-values", tmp_path / "values.yaml")
    best = plan(qwen, *traffic, *flags)["search"]["settings"][0]
    values = yaml.safe_load((tmp_path / "values.yaml").read_text())
    (deployment,) = render(values | dict(compile=dict(enabled=False)))["Deployment"]
    monkeypatch.setenv("VLLM_QAIC_BACKEND", "timed")
    monkeypatch.setenv("VLLM_QAIC_CARD", "ultra")
    for name, tier in dict(server=best, producer=best["producers"]).items():
        if container := containers(deployment).get(name):
            main = engine_of(parse_server(container["args"])).create_engine_config().qaic_plan.main
            replicas = main.config.chips.replicas
            assert container["resources"]["limits"]["qualcomm.com/qaic"] == 2 * replicas
            assert replicas * deployment["spec"]["replicas"] == tier["replicas"]
            assert (main.spec.slots, main.spec.chunk) == (
                tier["max_num_seqs"],
                tier["prefill_chunk"],
            )
        assert bool(container) == bool(tier)
