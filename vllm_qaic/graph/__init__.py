"""What the exporter and the back ends both know about the ONNX graph."""
