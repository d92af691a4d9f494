"""vLLM's own GPU code, run with our arguments on a stand-in for the device."""
