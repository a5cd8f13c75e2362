"""Run a checkpoint in transformers, in float32, with only some of its weights in memory."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from vllm_qaic.backends.memory import host_memory
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.checkpoints.lazy import Lazy, read_stored
from vllm_qaic.models.quiet import quiet_libraries

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Given a module, its input and its output. It may return another output.
Hook = Callable[[torch.nn.Module, tuple[torch.Tensor, ...], torch.Tensor], torch.Tensor | None]

# Weights may stay in so much of the host's free memory.
_KEPT_SHARE = 0.2
# A layer's experts are read from two banks in turn.
_RECENT = 2


class _ReadOnUse(TorchDispatchMode):
    """Gives each operator the data of its `Lazy` weights, and keeps as many as it has room for."""

    def __init__(self, room: float) -> None:
        super().__init__()
        self._room = room
        # By `id`. Each entry holds its weight too, so that no other tensor gets that id.
        self._kept: dict[int, tuple[Lazy, torch.Tensor]] = {}
        self._recent: OrderedDict[int, tuple[Lazy, torch.Tensor]] = OrderedDict()

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: tuple[type, ...],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if Lazy in types:
            args, kwargs = tree_map_only(Lazy, self._data, (args, kwargs))
        return func(*args, **kwargs or {})

    def _data(self, weight: Lazy) -> torch.Tensor:
        if held := self._kept.get(id(weight)) or self._recent.get(id(weight)):
            return held[1]
        data = read_stored(weight)
        if data.dtype != weight.dtype:
            # numpy asks for huge pages. In torch's memory, page faults take half of a short pass.
            data = torch.from_numpy(np.empty(data.shape, np.float32)).copy_(data)
        if data.nbytes <= self._room:
            self._room -= data.nbytes
            self._kept[id(weight)] = weight, data
        else:
            self._recent[id(weight)] = weight, data
            if len(self._recent) > _RECENT:
                self._recent.popitem(last=False)
        return data


@contextmanager
def oracle(
    checkpoint: Checkpoint, task: str = "generate", keeps_weights: bool = True
) -> Iterator["PreTrainedModel"]:
    """The unmodified model, which can be run inside the block."""
    with quiet_libraries(), torch.no_grad():
        model = checkpoint.load(task)
        # The others leave out soft caps and sinks.
        model.set_attn_implementation("eager")
        with _ReadOnUse(keeps_weights * _KEPT_SHARE * host_memory().free):
            yield model


@contextmanager
def hooked(model: torch.nn.Module, hooks: Mapping[str, Hook], step: str) -> Iterator[None]:
    """For one pass inside the block, call each hook after the module that has its name.

    A pass of a large model takes minutes, so a progress bar named `step` counts those modules.
    """
    with tqdm(total=len(hooks), desc=step, unit="matmul") as progress, ExitStack() as stack:

        def count(*_: object) -> None:
            progress.update()

        for name, hook in hooks.items():
            for own in (hook, count):
                stack.enter_context(model.get_submodule(name).register_forward_hook(own))
        yield
