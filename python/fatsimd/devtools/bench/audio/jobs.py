"""TRANSITIONAL"""

from fatsimd.devtools.bench.sections.audio.cases import EXAMPLES

__all__ = ["EXAMPLES"]
