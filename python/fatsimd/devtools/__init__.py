"""The tools that check the promises: verify, bench, the release gate, tme and the GPU check."""
