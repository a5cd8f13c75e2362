"""A compiled program's inputs, outputs and shapes, as the program itself describes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from vllm_qaic.backends.card.sdk import Sdk
from vllm_qaic.backends.protocol import Batch
from vllm_qaic.config.schema import Formats
from vllm_qaic.config.visible_devices import all_chips_visible
from vllm_qaic.errors import DeviceError, UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.lengths import ContextLengths
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.pooling import AS_COMPILED, Pool
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.signature import Indexing, Signature, StateSpec, Tensor, retained_output
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec, Spec

_DTYPES = {
    "FLOAT_TYPE": np.float32,
    "FLOAT_16_TYPE": np.float16,
    "INT8_Q_TYPE": np.int8,
    "UINT8_Q_TYPE": np.uint8,
    "INT16_Q_TYPE": np.int16,
    "INT32_Q_TYPE": np.int32,
    "INT32_I_TYPE": np.int32,
    "INT64_I_TYPE": np.int64,
    "INT8_TYPE": np.int8,
    "BFLOAT16_TYPE": ml_dtypes.bfloat16,
}
_REQUIRED = {names.INPUT_IDS, names.POSITION_IDS, names.LOGITS}
_ENCODER = {names.INPUT_IDS, names.ATTENTION_MASK}
_KNOWN = _REQUIRED | {names.BATCH_INDEX, names.LORA_IDS, *Shape(1, 1).length_inputs()}
_KNOWN |= {names.TAG, names.BLOCK_TABLE, names.HIDDEN_STATES, *names.TOKEN_INPUTS}
_ENCODER_INPUTS = {names.PIXEL_VALUES, names.INPUT_FEATURES}
_SAMPLER = {names.NEXT_TOKENS, names.RANDOM_NUMBERS, names.TOKEN_BITMASKS}
_SAMPLER |= {names.TEMPERATURES, names.MIN_PS, names.TOP_KS, names.TOP_PS, names.RANDOM_INTEGERS}


@dataclass(frozen=True)
class Layout:
    """The tensors of a compiled program."""

    # Every binding, in the runtime's order, as the first specialisation has it.
    bindings: dict[str, Tensor]
    # Empty for an encoder, and for a program on several chips whose state was not split.
    retained: dict[str, Tensor]
    # For each specialisation, the tensors that cross the bus in a run.
    passed: dict[Shape, dict[str, Tensor]]

    @property
    def vocab_size(self) -> int:
        """The width of the logits, in the shapes that return all of them."""
        return max(tensors[names.LOGITS].shape[-1] for tensors in self.passed.values())

    @property
    def caches(self) -> list[StateSpec]:
        """The states that hold the KV cache."""
        return _caches(self.retained)

    @property
    def hides_state(self) -> bool:
        """Whether the program is a decoder whose state is not among its bindings."""
        return not self.retained and names.POSITION_IDS in self.bindings

    def shape_taking(self, batch: Batch) -> Shape:
        """The specialisation whose inputs have the shapes of a batch's."""
        for shape, tensors in self.passed.items():
            if all(batch[n].shape == t.shape for n, t in tensors.items() if n in batch):
                return shape
        raise DeviceError(f"No compiled shape takes {[array.shape for array in batch.values()]}.")

    def contradicts(self, spec: Spec) -> bool:
        """Whether the program's shapes, context or slots differ from `spec`.

        How an MXINT8 cache looks to the host is not documented, so its shape proves nothing.
        """
        if sorted(self.passed) != sorted(spec.shapes):
            return True
        if isinstance(spec, EncoderSpec) or spec.formats.mxint8_kv or self.hides_state:
            return False
        if not self.caches:
            return any(state.shape[0] != spec.slots for state in _recurrent(self.retained))
        found = self.spec()
        rings = [cache for cache in self.caches if cache.kind.indexing is Indexing.RING]
        ring = spec.find(Rings)
        pages = spec.find(Pages)
        planned = {(ring.window, ring.length)} if ring else set()
        if {(ring.window, ring.shape[2]) for ring in rings} != planned:
            return True
        # If every layer has a ring, no binding shows the context.
        shows_context = len(rings) < len(self.caches)
        length = pages.length if pages else spec.ctx_len
        slots = 1 if pages else spec.slots
        return found.slots != slots or (shows_context and found.ctx_len != length)

    def spec(self) -> Spec:
        """The spec that the bindings imply. They do not show the weights' format."""
        if not self.retained:
            task = "classify" if names.LOGITS in self.bindings else "embed"
            pools = task == "embed" and len(self.bindings[names.OUTPUT].shape) == 2
            spec = EncoderSpec(task, tuple(self.passed))
            return spec.with_passes(Pool(AS_COMPILED) if pools else None)
        if not (caches := self.caches):
            raise DeviceError(
                "The program has no KV cache, so its context cannot be read. Compile it with "
                "`vllm-qaic compile`, which records it."
            )
        if odd := [cache for cache in caches if len(cache.shape) != 4]:
            raise DeviceError(
                f"The program shows a KV cache as {odd[0].shape}, so its slots and context cannot "
                "be read. Compile it with `vllm-qaic compile`, which records them."
            )
        slots = caches[0].shape[0]
        ctx_len = max(cache.shape[2] for cache in caches)
        return self.decoder_spec(ctx_len, slots, mxint8_kv=caches[0].dtype.itemsize == 1)

    def decoder_spec(self, ctx_len: int, slots: int, mxint8_kv: bool) -> ProgramSpec:
        """The spec of a decoder from the vendor's tools, whose state has these sizes."""
        spec = ProgramSpec(ctx_len, slots, tuple(self.passed), Formats(mxint8_kv=mxint8_kv))
        return spec.with_passes(
            Adapters() if names.LORA_IDS in self.bindings else None,
            ContextLengths() if names.CONTEXT in self.bindings else None,
        )


def open_program(sdk: Sdk, folder: Path) -> tuple[object, Layout]:
    """Read a compiled program, and give the runtime's Qpc object and the layout.

    This needs no chip. Raises an UnsupportedError if the runner cannot serve the program.
    """
    runtime = sdk.runtime()
    messages = sdk.messages()
    try:
        with all_chips_visible():
            qpc = runtime.Qpc(str(folder))
        status, data = qpc.getIoDescriptor()
    except Exception as error:  # The runtime's exception types are not documented.
        raise DeviceError(f"SDK {sdk.release} cannot read the program {folder}: {error}") from None
    if status != runtime.QStatus.QS_SUCCESS:
        raise DeviceError(f"SDK {sdk.release} cannot read the program {folder}: {status}.")
    description = messages.IoDesc()
    description.ParseFromString(bytes(data))
    dtypes = {getattr(messages, n): t for n, t in _DTYPES.items() if hasattr(messages, n)}

    def tensor(entry: Any) -> Tensor:  # noqa: ANN401
        # A type that is not listed can only be moved about, as bytes.
        return Tensor(tuple(entry.dims), np.dtype(dtypes.get(entry.type, np.uint8)))

    entries = sorted(description.selected_set.bindings, key=lambda binding: binding.index)
    # A binding's own dims need not be those of any run. One specialisation may go unlisted.
    allowed = [
        {entry.name: tensor(listed.shapes[entry.index]) for entry in entries}
        for listed in description.allowed_shapes
    ] or [{entry.name: tensor(entry) for entry in entries}]
    bindings = allowed[0]
    retained = {n: t for n, t in bindings.items() if retained_output(n) in bindings}
    staying = {*retained, *map(retained_output, retained)}
    moving = [name for name in bindings if name not in staying]
    rows = max(t[names.INPUT_IDS].shape[0] for t in allowed) if names.INPUT_IDS in bindings else 1
    _check_interface(folder, set(moving), retained, rows)
    for entry in entries:
        if entry.name not in moving and not entry.is_partial_buf_allowed:
            raise UnsupportedError(
                f"The program in {folder} cannot be served: {entry.name} must cross the bus in "
                "every run. Compile it with -retained-state."
            )
    passed = {_shape_of(tensors): {name: tensors[name] for name in moving} for tensors in allowed}
    return qpc, Layout(bindings, retained, passed)


def _caches(retained: dict[str, Tensor]) -> list[StateSpec]:
    return [state for state in Signature.read((), retained).states.values() if state.kind.is_kv]


def _recurrent(retained: dict[str, Tensor]) -> list[StateSpec]:
    return list(Signature.read((), retained).states_with(Indexing.RECURRENT).values())


def _shape_of(tensors: dict[str, Tensor]) -> Shape:
    if names.INPUT_IDS not in tensors:
        batch_size, seq_len, *_ = tensors[names.OUTPUT].shape
        return Shape(batch_size, seq_len if names.SEGMENTS in tensors else 1)
    batch_size, seq_len = tensors[names.INPUT_IDS].shape
    if names.POSITION_IDS not in tensors:
        return Shape(batch_size, seq_len)
    return Shape.of_decoder({name: tensor.shape for name, tensor in tensors.items()})


def _check_interface(
    folder: Path, moving: set[str], retained: dict[str, Tensor], rows: int
) -> None:
    if not retained and moving - names.RESULTS - {names.TOKEN_TYPE_IDS, names.TAG} == _ENCODER:
        return
    if not retained and moving & _ENCODER_INPUTS and names.OUTPUT in moving:
        return
    # The vendor's sampler gives no logits, so many requests could not be honoured with it.
    if names.NEXT_TOKENS in moving and names.LOGITS not in moving:
        problem = "its sampler gives no logits; compile it with `vllm-qaic compile`"
    elif extra := sorted(moving - _KNOWN - _SAMPLER):
        problem = f"it needs {extra[0]}, which the runner does not supply"
    elif missing := sorted(_REQUIRED - moving):
        problem = f"it has no {missing[0]}"
    elif retained and not (_caches(retained) or _recurrent(retained)):
        problem = "it retains no KV cache"
    elif names.BATCH_INDEX not in moving and rows > 1:
        problem = "it has several rows, and was compiled without continuous batching"
    else:
        return
    raise UnsupportedError(f"The program in {folder} cannot be served: {problem}.")
