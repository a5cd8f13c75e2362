"""Put the checks of `frontend/http_requests.py` in front of the server's routes."""

import functools
from types import ModuleType
from typing import Any

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import SERVERS


def _build(plugins: ModuleType) -> dict[str, object]:
    stock = plugins.load_endpoint_plugins

    @functools.wraps(stock)
    def load_endpoint_plugins(*args: Any, **kwargs: Any) -> list[object]:
        from vllm_qaic.frontend.http_requests import RequestChecks
        from vllm_qaic.patch.request_scope import sharing

        return [*stock(*args, **kwargs), RequestChecks(sharing)]

    return {"load_endpoint_plugins": load_endpoint_plugins}


PATCH = Patch(
    name="patch_request_bodies",
    module="vllm.plugins",
    targets={"load_endpoint_plugins": None},
    why="the API key guards few routes, a body has no limit, and deep nesting gives a 500",
    remove_when="a platform can add an endpoint plugin that VLLM_PLUGINS does not name",
    build=_build,
    required=True,
    used_by=SERVERS,
)
