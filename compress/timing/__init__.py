"""The timing loop and the machine's description. Only the standard library and NumPy are used, so a pack ships it."""
