"""Class names, and the mapping from label strings to class indices."""
