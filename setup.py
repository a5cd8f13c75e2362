import runpy
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
EXTRAS = ("audio", "redis", "lmcache", "nixl", "ray", "bitsandbytes", "gguf")


def read_requirements(name: str) -> list[str]:
    lines = (ROOT / "requirements" / name).read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


setup(
    name="vllm-qaic",
    version=runpy.run_path(str(ROOT / "vllm_qaic" / "version.py"))["__version__"],
    description="vLLM plugin for Qualcomm Cloud AI 100 cards, with a simulator",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["vllm_qaic", "vllm_qaic.*"]),
    package_data={
        "vllm_qaic": [
            "py.typed",
            "cost/timing.json",
            "models/census.json",
            "tools/sizing/report/page.html",
        ]
    },
    extras_require={name: read_requirements(f"{name}.txt") for name in EXTRAS},
    install_requires=read_requirements("common.txt"),
    entry_points={
        # One name in every group, so that VLLM_PLUGINS=qaic enables them together.
        "vllm.platform_plugins": ["qaic = vllm_qaic:register"],
        "vllm.general_plugins": ["qaic = vllm_qaic:register_patches"],
        "vllm.stat_logger_plugins": ["qaic = vllm_qaic.worker.metrics:PaddingMetrics"],
        "console_scripts": ["vllm-qaic = vllm_qaic.cli:main"],
    },
)
