"""What `dsp.verify` measures with: test signals, error bounds, golden files and charts."""
