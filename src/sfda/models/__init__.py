"""Classifiers, architectures, heads and model files."""
