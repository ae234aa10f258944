"""Growing, pruning and following trees."""
