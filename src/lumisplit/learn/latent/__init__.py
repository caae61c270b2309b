"""Latent Unmixing: its networks, its training data and its training."""
