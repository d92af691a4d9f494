"""RLHF post-training on Ray, Megatron and vLLM."""

from rlhf import packages

packages.prefer_ours()

__all__: list[str] = []
