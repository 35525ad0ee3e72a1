"""Choosing faster kernels and settings by measurement. No choice can change a result.

Three things choose, and all decide by the one `ab_test`: the check at `first_use`, the tuner's `search`, and
the replanner in `profiles`. Loading a model imports only `settings`, `store` and the top of `first_use`.
"""
