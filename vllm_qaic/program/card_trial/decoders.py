"""Run each shape of a decoder's program, and compare its logits with the reference's."""

import itertools
from collections.abc import Hashable, Iterator
from contextlib import closing

import numpy as np

from vllm_qaic.backends.paged import with_slots
from vllm_qaic.backends.protocol import Backend, Device
from vllm_qaic.features.refine.graph import Refine
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.traced_inputs import TracedInputs
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.planner.shapes import DEFAULT_CHUNK, decoder_spec
from vllm_qaic.program.card_trial.copies import Copy, tried_length
from vllm_qaic.program.card_trial.expected import Expected
from vllm_qaic.runtime.batching.pack import pack_rows, padded_run
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.store import Store

# Each shape runs after prompts of these lengths.
_PROMPT_LENGTHS = (2, 3, 4, 5, 6, 7)
# So many of the long sequence's last tokens are decoded.
_DECODED = 6
# The largest of many logits is about so many times their spread.
_LARGEST_LOGIT = 4


class DecoderCheck:
    """Two random sequences, with the logits that the plainest graph gives for them."""

    def __init__(self, copy: Copy, reference: Backend, store: Store) -> None:
        spec = self._spec = copy.program.decoder
        length = tried_length(spec)
        short = min(length, spec.chunk + max(_PROMPT_LENGTHS) + 1)
        random = np.random.default_rng(0)
        vocabulary = copy.program.model.size.vocab_size
        self._tokens = [random.integers(vocabulary, size=n).tolist() for n in (length, short)]
        plain = _plainest(copy, length)
        found: dict[Hashable, np.ndarray] = {}
        folder = copy.build(store, plain).program(reference).folder
        with closing(reference.load(folder, plain)) as device:
            for which, tokens in enumerate(self._tokens):
                for at in range(0, len(tokens), plain.chunk):
                    row = Row(0, at, tokens[at : at + plain.chunk], True, every_token=True)
                    (logits,) = device.run([padded_run([row], plain, plain.shapes[0])])
                    for position, each in enumerate(logits, at):
                        if position < short or position >= length - _DECODED - 1:
                            found[which, position] = each.copy()
        self.expected = Expected(found)

    def errors(self, device: Device) -> Iterator[tuple[str, list[float]]]:
        """What was run, and each row's error as a share of the logits' spread."""
        device = with_slots(device)
        for shape in self._spec.shapes:
            errors = [error for n in _PROMPT_LENGTHS for error in self._of_shape(device, shape, n)]
            yield "the shape {} x {}".format(*shape.grid), errors
        yield f"a sequence of {len(self._tokens[0])} tokens", [*self._of_long_sequence(device)]

    def _of_shape(self, device: Device, shape: Shape, prompt: int) -> Iterator[float]:
        """The first two rows follow prompts, and the others start sequences."""
        spec = self._spec
        room = min(spec.context_len(shape), len(self._tokens[1]))
        rows = []
        for index in range(shape.sequences):
            count = max(shape.seq_len, shape.chunk_rows if index == 0 else 1)
            # Every other run has padding.
            count = min(room, max(1, count - prompt % 2))
            start = min(room - count, prompt + index) if index < 2 else 0
            tokens = self._tokens[index % 2]
            slot = spec.slots - 1 - index
            if start:
                device.run(pack_rows([Row(slot, 0, tokens[:start], False)], spec)[0])
            rows.append(Row(slot, start, tokens[start : start + count], True))
        device.submit([padded_run(rows, spec, shape)])
        (result,) = device.collect(1)
        keys = [
            (index % 2, position)
            for index, row in enumerate(rows)
            for position in range(row.start if shape.num_logits > 1 else row.stop - 1, row.stop)
        ]
        if not shape.sampled:
            yield from itertools.starmap(self.expected.error, zip(keys, result.logits, strict=True))
            return
        # The sampler's inputs ask for the likeliest token.
        for key, token in zip(keys, result.tokens, strict=True):
            logits = self.expected.arrays[key]
            gap = logits.max() - logits[token] if 0 <= token < len(logits) else np.inf
            yield gap / self.expected.spread / _LARGEST_LOGIT

    def _of_long_sequence(self, device: Device) -> Iterator[float]:
        tokens = self._tokens[0]
        stops = range(max(1, len(tokens) - _DECODED), len(tokens) + 1)
        for start, stop in zip((0, *stops), stops, strict=False):
            logits = device.run(pack_rows([Row(0, start, tokens[start:stop], True)], self._spec)[0])
            yield self.expected.error((0, stop - 1), logits[-1][-1])


def _plainest(copy: Copy, length: int) -> ProgramSpec:
    """One shape, one slot, and only the passes that change what the program computes."""
    spec = copy.program.decoder
    size = copy.program.model.size
    chunk = min(DEFAULT_CHUNK, spec.ctx_len)
    shape = Shape(1, chunk, chunk, length if size.layers and length < spec.ctx_len else 0)
    return decoder_spec(spec.ctx_len, 1, [shape], spec.formats, type(spec)).with_passes(
        spec.find(TracedInputs), spec.find(Refine), ExpertForms(0) if size.experts else None
    )
