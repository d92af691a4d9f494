"""From files to prompts, and their order."""
