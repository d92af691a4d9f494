"""Ray: joining or starting a cluster, placing processes, calling them, and their failures."""
