"""Choosing a method for each layer, by its measured time and the damage that it does."""
