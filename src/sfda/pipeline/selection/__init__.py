"""Model selection with few labels or none."""
