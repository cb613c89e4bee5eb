"""Accuracy, counts and latency, as records."""
