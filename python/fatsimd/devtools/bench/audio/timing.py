"""TRANSITIONAL"""

from fatsimd.devtools.bench.sections.audio.runner import clip

__all__ = ["clip"]
