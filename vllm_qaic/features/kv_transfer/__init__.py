"""Disaggregated serving: one engine sends a prompt's KV cache to another."""
