"""The GPU backends, a module per kernel. They take and return torch tensors."""
