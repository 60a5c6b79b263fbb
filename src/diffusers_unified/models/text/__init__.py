"""A unified model as a language model of transformers: padded batches, its caches and `generate`."""
