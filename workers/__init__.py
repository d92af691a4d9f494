"""Where the work runs: Ray actors that hold Megatron and vLLM. Nothing here knows an RL algorithm."""
