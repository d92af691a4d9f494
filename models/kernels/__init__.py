"""Attention over sequences that lie end to end, on one device. Nothing here knows of ranks or trees."""
