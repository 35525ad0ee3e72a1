"""The section `kernels`: every kernel against the machine's limits, and float32 beside NumPy's BLAS."""
