"""Attention over a cache that it updates in place: the operator, and the cache's two formats."""
