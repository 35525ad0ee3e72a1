"""Measurements, and the report that is made of them. `measure.py` is the way in, `report.py` the format."""
