"""Data set downloads, directory layouts, splits and protocols."""
