"""Sublayers that pass information between tokens. `attention_config` names one for each layer."""
