"""Five audio programs, each a file with a function `effect`. They are here for `fatsimd bench` to run."""
