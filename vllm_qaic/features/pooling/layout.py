"""Which of a text's tokens are attended to and pooled. The frontend tells the worker."""

from typing import TYPE_CHECKING, Annotated

import msgspec

if TYPE_CHECKING:
    from vllm import PoolingParams

# The key in extra_kwargs.
LAYOUT = "qaic_layout"


class Layout(msgspec.Struct, forbid_unknown_fields=True):
    """The tokens that get other treatment than the rest. By default there are none."""

    # The ids of a prompt that is not pooled. vLLM may cut a text into parts, and only one has it.
    prompt: list[int] = []
    # How many of the last tokens get a vector, though no token attends to them.
    unattended: Annotated[int, msgspec.Meta(ge=0)] = 0
    # The ids whose vectors late interaction leaves out.
    skipped: list[int] = []


_PLAIN = Layout()


def layout_of(params: "PoolingParams") -> Layout:
    """A request's layout. Raises msgspec.ValidationError for one that is malformed."""
    given = (params.extra_kwargs or {}).get(LAYOUT)
    return _PLAIN if given is None else msgspec.convert(given, Layout)
