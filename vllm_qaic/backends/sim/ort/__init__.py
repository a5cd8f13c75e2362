"""onnxruntime through its C API. Its Python package takes custom operators only from a library."""
