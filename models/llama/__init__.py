"""The decoder of every ported family: Llama's, with the options of a `Blueprint`."""
