"""TRANSITIONAL"""

import sys

from fatsimd.devtools.bench.sections.kernels import blas

sys.modules[__name__] = blas
