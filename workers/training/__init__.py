"""Megatron: schedules, the optimizer, offloading and checkpoints."""
