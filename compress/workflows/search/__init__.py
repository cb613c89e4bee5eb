"""The search for the fastest model that keeps its accuracy, or the most accurate one that is fast enough."""
