"""What all model families share: packing, attention, sharded layers, heads and weight files."""
