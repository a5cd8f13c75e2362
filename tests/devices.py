"""Build and drive a device with no engine around it."""

import dataclasses

import numpy as np
from scipy.special import log_softmax
from transformers import AutoConfig

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.protocol import ProgramSpec, Shape
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.config import QaicConfig
from vllm_qaic.program.build import build_program
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row

CHUNK, CONTEXT, SLOTS = 16, 64, 4


def tiny_spec(ctx_len=CONTEXT, slots=SLOTS, chunk=CHUNK, **formats):
    return ProgramSpec(
        ctx_len, slots, (Shape(1, chunk), Shape(slots, 1), Shape(1, chunk, chunk)), **formats
    )


def checkpoint_of(model):
    return Checkpoint.find(model, AutoConfig.from_pretrained(model))


def backend_for(choice, spec):
    """`choice` is a back end's name, or a whole QaicConfig."""
    config = QaicConfig(backend=choice) if isinstance(choice, str) else choice
    mxint8_kv = getattr(spec, "mxint8_kv", False)
    return select_backend(dataclasses.replace(config, mxfp6=spec.mxfp6, mxint8_kv=mxint8_kv))


def card(sdk, **settings):
    return QaicConfig(backend="card", sdk_dir=sdk.root, **settings)


def build(model, store, spec=None, backend="sim"):
    spec = spec or tiny_spec()
    return build_program(checkpoint_of(model), spec, backend_for(backend, spec), store, "test")


def open_device(model, store, spec=None, backend="sim"):
    spec = spec or tiny_spec()
    return backend_for(backend, spec).load(build(model, store, spec, backend).folder, spec)


def feed(device, pieces):
    """Run (slot, start, tokens) pieces as one step; give the logprobs after each piece."""
    rows = [Row(slot, start, list(tokens), True) for slot, start, tokens in pieces]
    runs, owners = pack_rows(rows, device.spec)
    logits = np.concatenate(device.run(runs))
    return log_softmax(logits[np.argsort(owners)], axis=-1)


def decode_logprobs(device, slot, tokens, prompt_length):
    """Prefill, then decode the other tokens: the logprobs from the prompt's last token on."""
    steps = [(0, tokens[:prompt_length])]
    steps += [(at, tokens[at : at + 1]) for at in range(prompt_length, len(tokens))]
    return np.concatenate([feed(device, [(slot, start, piece)]) for start, piece in steps])
