"""The release gate. `judge.py` lists the gates; docs/gate.md says what each one asks."""
