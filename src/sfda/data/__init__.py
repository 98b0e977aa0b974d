"""Image loading, from files to network inputs."""
