"""The on-disk cache of decoded images and encoder features."""
