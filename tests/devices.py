"""Build and drive a device with no engine around it."""

import numpy as np
from scipy.special import log_softmax
from transformers import AutoConfig

from vllm_qaic.backends import select_backend
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Formats
from vllm_qaic.graph.shape import Shape
from vllm_qaic.models.measure import measure
from vllm_qaic.planner.rules.weights import passes_for_weights
from vllm_qaic.planner.shapes import decoder_spec
from vllm_qaic.program.build import Build
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row

CHUNK, CONTEXT, SLOTS = 16, 64, 4


def spec_of(ctx_len, slots, shapes, passes=(), **formats):
    return decoder_spec(ctx_len, slots, shapes, Formats(**formats)).with_passes(*passes)


def tiny_spec(ctx_len=CONTEXT, slots=SLOTS, chunk=CHUNK, passes=(), **formats):
    shapes = (Shape(1, chunk), Shape(slots, 1), Shape(1, chunk, chunk))
    return spec_of(ctx_len, slots, shapes, passes, **formats)


def checkpoint_of(model):
    return Checkpoint.find(model, AutoConfig.from_pretrained(model))


def config_of(**fields):
    """The plugin's settings, by the names of their fields."""
    return QaicConfig().updated(**fields)


def backend_for(choice, spec):
    """`choice` is a back end's name, or a whole QaicConfig."""
    config = config_of(backend=choice) if isinstance(choice, str) else choice
    return select_backend(config.updated(formats=spec.formats))


def card(sdk, **settings):
    return config_of(backend="card", sdk_dir=sdk.root, **settings)


def build_of(checkpoint, spec, store):
    """The spec gets the passes that the planner gives every program of this model."""
    info = measure(checkpoint.config, "generate" if spec.task == "encode" else spec.task)
    spec = spec.with_passes(*passes_for_weights(info, spec.formats))
    return Build(checkpoint, info, spec, store, "test")


def build(model, store, spec=None, backend="sim"):
    spec = spec or tiny_spec()
    return build_of(checkpoint_of(model), spec, store).program(backend_for(backend, spec))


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
