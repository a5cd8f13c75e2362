"""The device's side of a run."""

import functools
import tempfile
import threading
from pathlib import Path

import numpy as np


class Executor:
    """One loaded program. `arrays` maps bindings to the host's memory, inputs and outputs alike."""

    def __init__(self, archive, symbols, bindings):
        self._archive, self._symbols = archive, symbols
        self._count = len(bindings[0].shapes)
        self._matches = {}
        self._noise = {}
        self._lock = threading.Lock()

    @functools.cached_property
    def interpreter(self):
        from vllm_qaic.backends.reference.interpreter import Interpreter

        self._folder = tempfile.TemporaryDirectory(prefix="stand-in-")
        self._archive.extractall(self._folder.name)
        interpreter = Interpreter(Path(self._folder.name), self._symbols)
        # The session has read or mapped all it needs, and a killed process must leave no litter.
        self._folder.cleanup()
        return interpreter

    def match(self, arrays):
        """The specialisation that has these shapes, or None."""
        key = tuple((binding, array.shape) for binding, array in arrays.items())
        if key not in self._matches:
            fits = (k for k in range(self._count) if all(b.shapes[k] == s for b, s in key))
            self._matches[key] = next(fits, None)
        return self._matches[key]

    def compute(self, specialization, arrays, slices):
        with self._lock:
            state, inputs = self.interpreter.state, {}
            for binding, array in arrays.items():
                if binding.is_input:
                    # Without -retained-state, the interpreter still pairs tensors by name.
                    target = state if binding.name in state else inputs
                    target[binding.name] = binding.to_graph(array, specialization)
            for piece in slices:
                if piece.binding.is_input:
                    piece.write(state)
            outputs = self.interpreter.run(inputs)
            state = self.interpreter.state
            for binding, array in arrays.items():
                if not binding.is_input:
                    name = binding.name
                    result = outputs[name] if name in outputs else state[binding.state_name]
                    if result.shape != binding.graph_shapes[specialization]:
                        raise ValueError(f"{name} came out as {result.shape}, not as declared")
                    array[...] = binding.to_host(result)
            for piece in slices:
                if not piece.binding.is_input:
                    piece.read(state)

    def lose_state(self, suffix=""):
        """Zeros, not NaN: the next answer looks sound, and only a comparison shows the loss."""
        with self._lock:
            state = self.interpreter.state
            state.update({n: np.zeros_like(a) for n, a in state.items() if n.endswith(suffix)})

    def pretend(self, arrays, slices):
        """Fill the outputs with fixed noise."""
        for binding, array in arrays.items():
            if not binding.is_input:
                if (key := (binding, array.shape)) not in self._noise:
                    noise = np.random.default_rng(0).standard_normal(array.shape, np.float32)
                    self._noise[key] = (noise * (array.dtype.kind == "f")).astype(binding.dtype)
                array[...] = self._noise[key]
        for piece in slices:
            if not piece.binding.is_input:
                piece.array.fill(0)
