"""Running a model's code in confinement. Start reading at `box.py`."""
