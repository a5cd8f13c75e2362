"""Switch patches off, in a test's own process or in a server.

As a script, this is the `vllm` command with the patches in its first argument off.
"""

import contextlib
import dataclasses
import sys
from unittest import mock

HEADER = "x-patch-off"


@contextlib.contextmanager
def patch_off(*names):
    """vLLM's own code runs in place of these patches."""
    from vllm_qaic.patch.base import SWAPS

    with contextlib.ExitStack() as stack:
        for name in names:
            for swap in SWAPS[name]:
                stack.enter_context(mock.patch.object(*swap))
        yield


@contextlib.contextmanager
def broken(*names):
    """For a block, these patches have the state that they would have if their module were gone."""
    import vllm_qaic.patch
    from vllm_qaic.patch.base import SWAPS

    gone = dict(module="vllm.gone", required=True, module_is_optional=False)
    with mock.patch.dict(SWAPS):
        for name in names:
            SWAPS.pop(name, None)
        states = [
            (patch, (dataclasses.replace(patch, **gone) if patch.name in names else patch).apply())
            for patch in vllm_qaic.patch.PATCHES
        ]
    with (
        mock.patch("vllm_qaic.patch.base.STATES", states),
        mock.patch("vllm_qaic.patch.STATES", states),
    ):
        yield


async def by_header(request, call_next):
    """A middleware that switches off the patch which a request names, until it is answered."""
    with patch_off(*request.headers.getlist(HEADER)):
        return await call_next(request)


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    with patch_off(*sys.argv.pop(1).split()):
        main()
