"""`fatsimd batch`: a file of requests becomes a file of answers, here or on a cluster."""
