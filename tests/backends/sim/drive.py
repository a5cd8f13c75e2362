"""Run a program through a few hundred tokens. As a script, it takes pairs of FOLDER and OUT."""

import sys
from pathlib import Path

import numpy as np

from vllm_qaic.backends.protocol import Transfer
from vllm_qaic.backends.sim.device import SimDevice
from vllm_qaic.graph import names
from vllm_qaic.graph.signature import Indexing
from vllm_qaic.program.description import read_description
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row

# Each slot's prompt. They end around the strips and the chunks of the attention kernel.
PROMPTS = (3, 254, 15, 530)


def drive(device):
    """The logits after each prompt, and after three steps that decode them all."""
    rng = np.random.default_rng(0)
    adapters = device.signature.states_with(Indexing.ADAPTER)
    for lora_id in (1, 2) if adapters else ():
        matrices = {name: rng.normal(0, 0.1, own.shape[1:]) for name, own in adapters.items()}
        narrow = {name: matrix.astype(np.float32) for name, matrix in matrices.items()}
        device.run([Transfer(lora_id, 0, narrow, upload=True)])
    steps = [[(slot, 0, length)] for slot, length in enumerate(PROMPTS)]
    steps += [[(slot, at + step, 1) for slot, at in enumerate(PROMPTS)] for step in range(3)]
    logits = []
    for pieces in steps:
        rows = [
            Row(
                slot,
                at,
                rng.integers(3, 64, count).tolist(),
                True,
                extras={names.LORA_IDS: slot % 3},
            )
            for slot, at, count in pieces
        ]
        logits += device.run(pack_rows(rows, device.spec)[0])
    return np.concatenate(logits)


if __name__ == "__main__":
    for folder, out in zip(map(Path, sys.argv[1::2]), sys.argv[2::2], strict=True):
        np.save(out, drive(SimDevice(folder, read_description(folder).spec, 2)))
