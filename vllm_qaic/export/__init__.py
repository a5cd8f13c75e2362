"""Hugging Face checkpoint to ONNX."""
