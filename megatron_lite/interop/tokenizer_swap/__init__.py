"""Give a trained model another tokenizer, with embeddings that begin from what it knows."""
