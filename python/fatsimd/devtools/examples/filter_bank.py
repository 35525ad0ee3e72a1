"""A bank of 32 fourth-order band-passes from 40 Hz to 16 kHz, with a gain for each. Bands are lanes."""

from fatsimd import dsp

NOTES = [28 + 3.33 * band for band in range(32)]  # the centres
GAINS_DB = [-3.0 * (band % 4) for band in range(32)]
Q = 3.3


def bank(channel: dsp.Signal) -> dsp.Signal:
    centres = dsp.midi_to_hz(NOTES)
    bands = dsp.bandpass(dsp.bandpass(channel, centres, Q), centres, Q)
    return dsp.sum(bands * dsp.db_to_gain(dsp.param("gains_db", GAINS_DB, -100, 24)))


def effect(x: dsp.Signal) -> dsp.Signal:
    return dsp.each(bank, x)
