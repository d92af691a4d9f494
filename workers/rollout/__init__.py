"""vLLM: sampling responses."""
