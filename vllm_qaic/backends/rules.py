"""The card's rules for work. What a card does when they are broken is not known."""

from collections.abc import Sequence

import numpy as np

from vllm_qaic.backends.protocol import Batch, Device, Run, Transfer, Work
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec


def check_work(work: Sequence[Work], device: Device, vocab_size: int) -> None:
    """Raise a DeviceError for a run or a transfer that the device's program cannot take."""
    vocab_size = device.spec.input_vocab or vocab_size
    for item in work:
        if isinstance(item, Run):
            _check_run(item, device.spec, vocab_size)
        else:
            _check_transfer(item, device)


def check_batches(batches: Sequence[Batch], spec: EncoderSpec) -> None:
    """Raise a DeviceError unless each batch of text has a compiled shape and right padding."""
    masks = (batch[names.ATTENTION_MASK] for batch in batches if names.ATTENTION_MASK in batch)
    for mask in masks:
        if mask.shape not in (shape.grid for shape in spec.shapes):
            raise DeviceError(f"No compiled shape takes {mask.shape}. There are {spec.shapes}.")
        if (np.diff(mask) > 0).any():
            raise DeviceError("Rows must be padded on the right.")


def _check_transfer(transfer: Transfer, device: Device) -> None:
    if device.transfer_fault:
        raise DeviceError(f"The program's state cannot be copied: {device.transfer_fault}.")
    for name, array in transfer.arrays.items():
        state = device.signature.states[name]
        slots, heads, length, width = state.shape
        last_start = length - transfer.length(name)
        inside = 0 <= transfer.slot < slots and 0 <= transfer.start <= last_start
        alike = array.shape[::2] == (heads, width) and array.dtype == state.dtype
        if not (inside and alike):
            raise DeviceError(
                f"A {array.dtype} slice {array.shape} at slot {transfer.slot} and position "
                f"{transfer.start} does not fit {name}, which is {state.dtype} {state.shape}."
            )


def _check_run(run: Run, spec: ProgramSpec, vocab_size: int) -> None:
    ids = run.input_ids
    positions = run.position_ids
    slots = run.batch_index
    if not ids.dtype == positions.dtype == slots.dtype == np.int64:
        raise DeviceError("The inputs of a run must be int64.")
    compiled = ids.shape == run.shape.grid and run.shape in spec.shapes
    if not compiled or positions.shape != ids.shape or slots.shape != (len(ids), 1):
        raise DeviceError(
            f"No compiled shape takes input_ids {ids.shape}, position_ids {positions.shape} and "
            f"batch_index {slots.shape}. The program has {spec.shapes}."
        )

    # The chip waits for this, and on so few numbers lists are faster than numpy.
    context_len = spec.context_len(run.shape)
    rings = spec.find(Rings)
    adapters = spec.find(Adapters)
    used: list[int] = []
    tokens: list[int] = []
    for row, row_ids, (slot,) in zip(positions.tolist(), ids.tolist(), slots.tolist(), strict=True):
        if not (length := len(row) - row.count(names.PADDING)):
            continue
        if row[0] < 0 or row[:length] != [*range(row[0], row[0] + length)]:
            raise DeviceError("A row's positions must count up by one, then be padded with -1.")
        if row[length - 1] >= context_len:
            raise DeviceError(f"Position {row[length - 1]} is past the context of {context_len}.")
        if rings and length > rings.longest_row:
            raise DeviceError(f"A row of {length} tokens would overwrite its window in the rings.")
        used.append(slot)
        tokens += row_ids[:length]
    if not used:
        return
    if run.shape.chunk_rows > 1:
        chunk = positions[: run.shape.chunk_rows, 0]
        length = int((chunk >= 0).sum())
        in_order = length and (np.diff(chunk[-length:]) == 1).all() and chunk[-length] >= 0
        if not in_order or len(set(used[:length])) > 1:
            raise DeviceError("A chunk's rows must be padded first, then count up in one slot.")
        del used[1:length]
    if min(tokens) < 0 or max(tokens) >= vocab_size:
        raise DeviceError(f"A token id is outside the vocabulary of {vocab_size}.")
    if adapters and adapters.max_loras:
        lora_ids = run.extras[names.LORA_IDS]
        if lora_ids.min() < 0 or lora_ids.max() > adapters.max_loras:
            raise DeviceError(f"lora_ids has {lora_ids.ravel()}, and no such LoRA index exists.")
    if min(used) < 0 or max(used) >= spec.slots or len(set(used)) < len(used):
        raise DeviceError(f"Live rows need distinct slots below {spec.slots}, and have {used}.")
