"""Supervised fine-tuning (SFT), reward modelling and DPO."""
