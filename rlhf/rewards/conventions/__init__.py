"""How reward functions are called: one protocol in `base.py`, and an adapter for each outside convention."""
