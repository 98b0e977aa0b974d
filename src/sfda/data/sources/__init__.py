"""Image sources: directories, list files, tables and in-memory data."""
