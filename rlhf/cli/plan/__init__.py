"""`rlhf plan`: which layouts fit a cluster, from a model's config alone."""
