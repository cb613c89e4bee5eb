"""Models for other programs and other machines: exports and packs."""
