"""The keys of each mixer and FFN type, with their checks. The modules that they configure are in `model/`."""
