"""A compiled program's folder: its description, and whether it suits an engine."""
