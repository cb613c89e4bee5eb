"""A traced model: its operators, pointwise units, coupled channels and counts."""
