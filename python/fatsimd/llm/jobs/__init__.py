"""Whole jobs on a model: batches, perplexity, quantizing and replay."""
