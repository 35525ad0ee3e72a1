"""64 voices that play by themselves, each a sawtooth, a ladder filter and an envelope. Voices are lanes."""

from fatsimd import dsp

VOICES = range(64)
# The overtones of A and of E, each a little out of tune.
PITCHES = [(55, 82.5)[voice % 2] * (1 + voice // 4) * (1 + voice % 4 / 1024) for voice in VOICES]
TEMPOS = [0.5 + voice * 37 % 64 / 32 for voice in VOICES]  # notes a second
POSITIONS = [voice * 27 % 64 / 31.5 - 1 for voice in VOICES]
ADSR = 0.01, 0.2, 0.5, 0.4
BRIGHTNESS, RESONANCE, LEVEL = 4.0, 0.5, 0.0625


def effect() -> dsp.Signal:
    pitch = dsp.param("pitches", PITCHES, 20, 5000)
    cutoff = pitch * dsp.param("brightness", BRIGHTNESS, 1, 16)
    tone = dsp.ladder(dsp.saw(pitch), cutoff, dsp.param("resonance", RESONANCE, 0, 1))
    gate = dsp.phasor(TEMPOS) < 0.5
    return LEVEL * dsp.pan(tone * dsp.adsr(gate, *ADSR), POSITIONS)
