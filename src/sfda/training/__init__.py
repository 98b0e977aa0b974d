"""Training infrastructure shared by all methods: precision, graph capture, streams, checkpoints and resuming."""
