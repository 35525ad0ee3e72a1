"""A forward pass as a list of operations, and the plans and buffers that run it.

builder.py and network.py have what every network needs. causal.py adds what a decoder with a KV cache needs.
"""
