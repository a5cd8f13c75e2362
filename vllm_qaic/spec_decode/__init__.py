"""Speculative decoding: proposers guess tokens, and the model verifies them in one run."""
