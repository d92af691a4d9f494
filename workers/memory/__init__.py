"""What a run will hold on each GPU, and the settings with which that fits."""
