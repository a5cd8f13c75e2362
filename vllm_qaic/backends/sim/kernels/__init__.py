"""The simulator's kernels. Numba compiles them for this processor, and onnxruntime calls them."""
