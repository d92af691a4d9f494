"""An episode's `chat` behind the HTTP APIs that agents' clients speak, with one adapter file for each."""
