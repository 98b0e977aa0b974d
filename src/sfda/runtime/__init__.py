"""Devices, memory, files, settings and errors."""
