"""Text generation. An Engine makes Sequences, and a Scheduler runs many of them in each batch."""
