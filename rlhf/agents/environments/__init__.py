"""`agent.env`. `base.py` says what an environment is, and each other convention has an adapter."""
