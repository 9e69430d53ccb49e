"""Methods that examine a model without changing it."""
