"""Algorithms that methods and model selection share."""
