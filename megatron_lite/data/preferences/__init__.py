"""Pairs for DPO and reward models, and rated completions for KTO."""
