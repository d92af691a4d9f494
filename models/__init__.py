"""The networks. Nothing here knows Ray, vLLM or reinforcement learning."""
