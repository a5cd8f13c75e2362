"""The modules of the quick tier, which `pytest --quick` runs. None of them starts an engine."""

from pathlib import Path

TESTS = Path(__file__).parent
# The tier must stay under 3 minutes on 2 cores, and needs no download and no other program.
QUICK = (
    "backends/test_devices.py",
    "graph/test_check.py",
    "backends/test_reference.py",
    "checkpoints/test_library_fields.py",
    "cli/test_cache.py",
    "cli/test_host_settings.py",
    "docs/test_*.py",
    "planner/test_shapes.py",
    "frontend/test_fields.py",
    "export/test_export.py",
    "features/test_grids.py",
    "patch/test_base.py",
    "patch/test_docs.py",
    "program/test_store.py",
    "runtime/test_rejection.py",
    "runtime/test_sampler.py",
    "tools/test_catalogue.py",
    "features/test_back_off.py",
    "test_compat.py",
    "test_config.py",
    "test_envs.py",
    "features/test_proposers.py",
    "test_redaction.py",
    "test_tiers.py",
)


def quick_modules():
    return {path for pattern in QUICK for path in TESTS.glob(pattern)}
