"""Two reverse proxies for vLLM's servers: a model switch, and a prefill and decode router."""
