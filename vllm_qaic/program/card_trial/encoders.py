"""Run each shape of a program for whole texts, and compare its results with the reference's."""

import dataclasses
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from vllm_qaic.backends.protocol import Backend, Encoder
from vllm_qaic.features.pooling.batches import Text, group
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import EncoderSpec
from vllm_qaic.program.card_trial.copies import Copy
from vllm_qaic.program.card_trial.expected import Expected
from vllm_qaic.store import Store


class EncoderCheck:
    """A batch of random texts for each shape, with the reference's results."""

    def __init__(self, copy: Copy, reference: Backend, store: Store) -> None:
        spec = copy.program.spec
        assert isinstance(spec, EncoderSpec)
        self._spec = spec
        self._vocabulary = copy.program.model.size.vocab_size
        folder = copy.build(store).program(reference).folder
        with closing(reference.load_encoder(folder, spec)) as encoder:
            results = {shape: self._results(encoder, shape) for shape in spec.shapes}
        self.expected = Expected(
            {(shape, at): one for shape in results for at, one in enumerate(results[shape])}
        )

    def errors(self, encoder: Encoder) -> Iterator[tuple[str, list[float]]]:
        """What was run, and each text's error."""
        for shape in self._spec.shapes:
            results = enumerate(self._results(encoder, shape))
            errors = [self.expected.error((shape, at), one) for at, one in results]
            yield "the shape {} x {}".format(*shape.grid), errors

    def _results(self, encoder: Encoder, shape: Shape) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        lengths = random.integers(shape.seq_len // 2, shape.seq_len, shape.batch_size) + 1
        texts = [Text(random.integers(3, self._vocabulary, n).tolist()) for n in lengths]
        ((order, batch),) = group(texts, dataclasses.replace(self._spec, shapes=(shape,)))
        (output,) = encoder.run([batch])
        # A program that does not pool gives vectors for the padding too.
        rows = zip(output, lengths[order], strict=True)
        return [row[:length] if row.ndim > 1 else row for row, length in rows]
