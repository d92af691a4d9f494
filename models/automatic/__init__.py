"""Tensor parallelism for transformers models that have no port."""
