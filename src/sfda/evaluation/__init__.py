"""Scoring, and the only package with access to target labels."""
