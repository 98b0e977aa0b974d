"""Self-contained HTML pages that make no requests. Only the labelling page runs a script."""
