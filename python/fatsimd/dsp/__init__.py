"""Compiles plain Python audio code to vector code, with the same bits on every CPU and block size."""

from typing import TYPE_CHECKING

# This is the list of public names. "x as x" tells type checkers so.
from fatsimd.dsp.ir import ProgramError as ProgramError
from fatsimd.dsp.ir.graph_json import from_json as from_json
from fatsimd.dsp.ir.graph_json import to_json as to_json
from fatsimd.dsp.language.primitives import clip as clip
from fatsimd.dsp.language.primitives import convolve as convolve
from fatsimd.dsp.language.primitives import cos as cos
from fatsimd.dsp.language.primitives import delay as delay
from fatsimd.dsp.language.primitives import each as each
from fatsimd.dsp.language.primitives import exp as exp
from fatsimd.dsp.language.primitives import exp2 as exp2
from fatsimd.dsp.language.primitives import feedback as feedback
from fatsimd.dsp.language.primitives import floor as floor
from fatsimd.dsp.language.primitives import latency as latency
from fatsimd.dsp.language.primitives import log as log
from fatsimd.dsp.language.primitives import log2 as log2
from fatsimd.dsp.language.primitives import log10 as log10
from fatsimd.dsp.language.primitives import maximum as maximum
from fatsimd.dsp.language.primitives import minimum as minimum
from fatsimd.dsp.language.primitives import noise as noise
from fatsimd.dsp.language.primitives import param as param
from fatsimd.dsp.language.primitives import sample_rate as sample_rate
from fatsimd.dsp.language.primitives import select as select
from fatsimd.dsp.language.primitives import sin as sin
from fatsimd.dsp.language.primitives import sin_turns as sin_turns
from fatsimd.dsp.language.primitives import sqrt as sqrt
from fatsimd.dsp.language.primitives import sum as sum
from fatsimd.dsp.language.primitives import switch as switch
from fatsimd.dsp.language.primitives import table as table
from fatsimd.dsp.language.primitives import tan as tan
from fatsimd.dsp.language.primitives import tanh as tanh
from fatsimd.dsp.language.signals import Signal as Signal
from fatsimd.dsp.language.signals import lanes_of as lanes_of
from fatsimd.dsp.language.signals import signal as signal
from fatsimd.dsp.language.signals import stack as stack
from fatsimd.dsp.library.dynamics import compressor as compressor
from fatsimd.dsp.library.dynamics import limiter as limiter
from fatsimd.dsp.library.dynamics import waveshaper as waveshaper
from fatsimd.dsp.library.envelopes import adsr as adsr
from fatsimd.dsp.library.envelopes import envelope as envelope
from fatsimd.dsp.library.filters import allpass as allpass
from fatsimd.dsp.library.filters import bandpass as bandpass
from fatsimd.dsp.library.filters import fir as fir
from fatsimd.dsp.library.filters import high_shelf as high_shelf
from fatsimd.dsp.library.filters import highpass as highpass
from fatsimd.dsp.library.filters import ladder as ladder
from fatsimd.dsp.library.filters import low_shelf as low_shelf
from fatsimd.dsp.library.filters import lowpass as lowpass
from fatsimd.dsp.library.filters import notch as notch
from fatsimd.dsp.library.filters import peak as peak
from fatsimd.dsp.library.filters import sosfilt as sosfilt
from fatsimd.dsp.library.filters import svf as svf
from fatsimd.dsp.library.mixing import mix as mix
from fatsimd.dsp.library.mixing import pan as pan
from fatsimd.dsp.library.oscillators import phasor as phasor
from fatsimd.dsp.library.oscillators import saw as saw
from fatsimd.dsp.library.oscillators import sine as sine
from fatsimd.dsp.library.oscillators import square as square
from fatsimd.dsp.library.oscillators import triangle as triangle
from fatsimd.dsp.library.recurrences import biquad as biquad
from fatsimd.dsp.library.recurrences import follower as follower
from fatsimd.dsp.library.recurrences import onepole as onepole
from fatsimd.dsp.library.reverbs import reverb as reverb
from fatsimd.dsp.library.units import db_to_gain as db_to_gain
from fatsimd.dsp.library.units import gain_to_db as gain_to_db
from fatsimd.dsp.library.units import midi_to_hz as midi_to_hz
from fatsimd.dsp.passes import PASSES as PASSES
from fatsimd.dsp.program import Program as Program
from fatsimd.dsp.program import compile as compile
from fatsimd.dsp.runtime.streams import Stream as Stream
from fatsimd.dsp.verification import verify as verify

if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    __all__ = ["PASSES", *sorted(name for name, value in globals().items() if callable(value))]
