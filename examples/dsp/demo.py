"""Plays the synthesizer through the reverb and the channel strip: python demo.py OUT.wav

The five example programs are in the package, in fatsimd/devtools/examples."""

import argparse
import wave

import numpy as np

from fatsimd import dsp
from fatsimd.devtools.examples import channel_strip, reverb, synthesizer


def effect():
    return channel_strip.effect(reverb.effect(synthesizer.effect()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the WAV file to write")
    stream = dsp.compile(effect, 48_000).stream()
    with wave.open(parser.parse_args().out, "wb") as sound:
        sound.setparams((2, 2, 48_000, 0, "NONE", ""))
        for brightness in np.linspace(1, 12, 60):
            stream.set(brightness=brightness)
            sound.writeframes((stream.process(4800) * 32767).astype(np.int16))
