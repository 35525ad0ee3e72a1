"""A stereo channel strip: a high-pass, four bands of EQ, a compressor, saturation and a limiter."""

from fatsimd import dsp

RUMBLE_HZ = 80.0
BANDS = {  # the filter, hertz, decibels and Q
    "bass_db": (dsp.low_shelf, 200.0, 2.0, 0.7),
    "body_db": (dsp.peak, 500.0, -3.0, 1.0),
    "presence_db": (dsp.peak, 3000.0, 4.0, 1.4),
    "air_db": (dsp.high_shelf, 10_000.0, 2.0, 0.7),
}
THRESHOLD_DB, RATIO, ATTACK, RELEASE = -18.0, 3.0, 0.005, 0.12
DRIVE_DB = 12.0
CEILING_DB, RECOVERY, LOOKAHEAD = -3.0, 0.05, 0.005


def effect(x: dsp.Signal) -> dsp.Signal:
    x = dsp.highpass(x, RUMBLE_HZ)
    for name, (band, frequency, gain_db, q) in BANDS.items():
        x = band(x, frequency, dsp.param(name, gain_db, -18, 18), q)
    x = dsp.compressor(x, dsp.param("threshold_db", THRESHOLD_DB, -60, 0), RATIO, ATTACK, RELEASE)
    x = dsp.waveshaper(x, dsp.param("drive_db", DRIVE_DB, 0, 36))
    return dsp.limiter(x, CEILING_DB, RECOVERY, lookahead=LOOKAHEAD)
