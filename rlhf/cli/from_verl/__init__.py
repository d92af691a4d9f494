"""`rlhf from-verl`: the overrides of verl 0.9.1 as ours."""
