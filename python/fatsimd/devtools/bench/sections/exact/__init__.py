"""The sections `exact` and `exact-matmul`: fatsimd.exact beside NumPy, SciPy and others."""
