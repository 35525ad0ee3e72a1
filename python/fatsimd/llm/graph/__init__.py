"""A forward pass as a list of operations, and the plans and buffers that run it."""
