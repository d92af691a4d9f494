"""Settings: their classes, how Hydra composes them, and their page. Nothing heavy is imported."""
