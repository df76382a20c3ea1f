"""Conversations as data: checked messages, the chat template, and the tokens and labels that it gives."""
