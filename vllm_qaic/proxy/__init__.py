"""Servers that stand before vLLM's: one switches models, and one routes to prefill and decode."""
