"""The section `dsp`: audio programs beside plain C, Faust, numba, SciPy, NumPy and pedalboard."""
