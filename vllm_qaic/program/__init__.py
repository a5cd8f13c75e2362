"""Programs: their shapes, the memory that they need, and the cache that keeps them."""
