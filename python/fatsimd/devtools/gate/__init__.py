"""The release gate. `judge.py` lists the gates; docs/internals/gate.md explains each."""
