"""The models of a run as the controller knows them: configs and tokenizers, but no weights."""
