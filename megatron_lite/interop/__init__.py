"""Other projects' formats: transformers' models in and out, and GPT-NeoX's checkpoints in."""
