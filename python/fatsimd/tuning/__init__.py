"""The autotuner, and the check at first use.

A load imports only `settings`, `store` and `first_use`. `duel` and `search` measure for the tuner;
`vetting`, `evidence` and `probes` are behind `first_use`.
"""
