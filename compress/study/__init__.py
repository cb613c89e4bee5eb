"""Runs and searches, built from all the other packages."""
