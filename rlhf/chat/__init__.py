"""From conversations to tokens and back, for prompts, agents and supervised rows alike."""
