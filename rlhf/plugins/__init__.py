"""Loading and running users' code: one loader, and one pool of processes."""
