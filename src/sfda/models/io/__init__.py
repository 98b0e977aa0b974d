"""Loading and saving of checkpoints, hub models and sfda model files."""
