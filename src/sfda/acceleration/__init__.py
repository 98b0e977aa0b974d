"""Tracing, fusion and compilation of a network's forward pass."""
