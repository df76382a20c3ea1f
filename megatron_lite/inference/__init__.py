"""Using a trained model: generating text, scoring it, and lm-evaluation-harness's tasks."""
