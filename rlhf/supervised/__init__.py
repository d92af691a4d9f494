"""The stages before RL: supervised fine-tuning, reward modelling and DPO."""
