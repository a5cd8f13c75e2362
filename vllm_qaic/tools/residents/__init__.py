"""Divide a host's chips, cores and memory among models that are loaded together."""
