"""Let `LLM(**dataclasses.asdict(EngineArgs(...)))` mean what those EngineArgs meant."""

import functools
from types import ModuleType
from typing import Any

from vllm_qaic.patch.base import Patch


def _build(llm: ModuleType) -> dict[str, object]:
    stock = llm.LLM.__init__

    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        from vllm_qaic.frontend.defaults import without_dumped_defaults

        stock(self, *args, **without_dumped_defaults(kwargs))

    return {"LLM.__init__": init}


PATCH = Patch(
    name="patch_round_trip",
    module="vllm.entrypoints.llm",
    # The other arguments pass through untouched, so any signature serves.
    targets={"LLM.__init__": None},
    why="once asdict has made a dict of a default config, vLLM refuses it or takes it as set",
    remove_when="LLM takes the dict of any EngineArgs",
    build=_build,
)
