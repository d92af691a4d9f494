"""`agent.tools`. `base.py` says what a tool is, and each other convention has an adapter."""
