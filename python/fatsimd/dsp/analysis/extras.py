"""The packages of the `dsp` extra, each imported only when it is needed."""

import importlib
from typing import Any

from fatsimd._errors import UnsupportedError


def need(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"{purpose} needs {error.name or module}; install it with: pip install 'fatsimd[dsp]'"
        ) from None
    except OSError as error:  # soundfile has no wheel with libsndfile for some systems
        raise UnsupportedError(f"{purpose} needs {module}, which cannot be loaded: {error}") from None
