"""What the methods share. Nothing here is public unless another module exports it."""
