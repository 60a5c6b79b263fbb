"""Sparse prefill and small KV caches."""
