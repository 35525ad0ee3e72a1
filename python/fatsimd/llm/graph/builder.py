from fatsimd.llm.graph.causal import CausalGraph

Graph = CausalGraph  # TRANSITIONAL
