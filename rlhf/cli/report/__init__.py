"""`rlhf report`: run folders as one page that needs no server and no network."""
