from tests.checkpoints.conftest import hub  # noqa: F401
from tests.cli.conftest import command  # noqa: F401
from tests.sizing.conftest import plan, qwen  # noqa: F401
