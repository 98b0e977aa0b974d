"""Decoding of image files to resized uint8 RGB."""
