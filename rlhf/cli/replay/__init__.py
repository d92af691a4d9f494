"""`rlhf replay`: a step of a run again, and what has made its gradient."""
