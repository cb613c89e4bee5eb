"""The native operators. Each class holds one operator's packing, algorithm and schedule."""
