"""Model folders and result files."""
