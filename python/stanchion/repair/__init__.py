"""Methods that change a trained model."""
