"""A checkpoint's tensors, checked, quantized and packed, and the identity of the result."""
