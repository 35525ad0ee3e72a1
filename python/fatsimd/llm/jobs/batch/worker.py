"""What a Dask worker does with a chunk of requests."""

import pickle
import threading

from fatsimd import _native
from fatsimd._errors import Error
from fatsimd.llm.jobs.batch.local import answer_all
from fatsimd.llm.load import load_referenced

# A worker runs one chunk at a time, on all its threads, which reads the weights once for each step. A chunk
# on each thread would read them as many times as there are threads, and need as many KV caches.
_ONE_AT_A_TIME = threading.Lock()


def versions() -> str:
    build = _native.info()["build"]
    return f"fatsimd {build['version']} with numerics version {build['numerics']}"


def answer_chunk(client_versions: str, chunk: bytes, threads: int) -> bytes | str:
    """The pickled outputs, or what keeps this worker from making them."""
    try:
        if versions() != client_versions:
            return f"has {versions()}, but the job needs {client_versions}; install the same everywhere"
        reference, job, requests = pickle.loads(chunk)
        threads = reference.threads or min(threads, _native.info()["threads"])
        with _ONE_AT_A_TIME:
            engine = load_referenced(reference._replace(threads=threads))
            return pickle.dumps(list(answer_all(engine, job, requests)))
    except (Error, OSError, MemoryError) as error:
        return f"failed: {str(error) or 'not enough memory'}"
