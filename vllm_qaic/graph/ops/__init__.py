"""The bodies of the ONNX functions that the graph calls."""
