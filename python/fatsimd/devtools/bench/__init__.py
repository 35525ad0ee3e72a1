"""`fatsimd bench`. What it measures is in `sections/`, and `sections/suite.py` is the way in.

The files here are what the sections share: the `settings`, the `report` that they add to, `timing`, the
machine's `limits`, and the `markdown` of their tables.
"""
