"""Compare an engine's results with transformers', and find the cause of any error."""
