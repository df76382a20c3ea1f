"""Validation loss and evaluation tasks during training."""
