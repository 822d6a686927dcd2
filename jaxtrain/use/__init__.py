"""The commands that use a saved model."""
