"""Reward plugins, their process pool, built-in graders and reward models."""
