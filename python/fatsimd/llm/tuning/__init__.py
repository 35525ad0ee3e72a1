"""A model's side of tuning, profiling and re-planning."""
