"""The Tensor-Memory Equilibrium model: a roofline for float64 that is emulated on narrow units."""
