"""Methods that examine a model."""
