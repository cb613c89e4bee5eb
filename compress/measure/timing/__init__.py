"""The timing loop and its processes. Only the standard library and NumPy are used, so a pack ships it."""
