"""Profile-guided optimization of audio streams: recording profiles, hints from them, and re-planning."""
