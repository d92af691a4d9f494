"""Reading and writing Hugging Face folders: configs, weights, GPTQ and adapters."""
