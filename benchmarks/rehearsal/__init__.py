"""The GPU path at full size without a GPU: torch's meta device plays one. See `__main__.py`."""
