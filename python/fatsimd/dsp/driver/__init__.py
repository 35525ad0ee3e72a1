"""The compiler's driver: it takes a graph through the passes and a back end, and explains the result."""
