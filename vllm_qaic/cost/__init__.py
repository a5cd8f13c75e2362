"""The memory and the arithmetic that a model needs, worked out from its config."""
