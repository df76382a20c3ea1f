"""Sublayers that act on each token alone. `ffn_config` names one for each layer."""
