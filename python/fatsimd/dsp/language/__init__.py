"""The language: signals, the primitives that work on them, and the tracer that records both as a graph."""
