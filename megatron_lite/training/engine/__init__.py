"""The model and its optimizer on DeepSpeed. No other package touches DeepSpeed's private names."""
