"""Takes the measurements that the settings ask for."""

from collections.abc import Iterator

from fatsimd import _native
from fatsimd._errors import ArgumentError
from fatsimd.core.checks import real, thread_count, whole
from fatsimd.devtools.bench.blas import measure_blas
from fatsimd.devtools.bench.exact import measure_exact
from fatsimd.devtools.bench.exact_matmul import measure_exact_matmul
from fatsimd.devtools.bench.kernels import chosen_kernels, measure_kernels
from fatsimd.devtools.bench.limits import measure_limits, raise_limits
from fatsimd.devtools.bench.model import choose_flags, measure_model
from fatsimd.devtools.bench.report import Record
from fatsimd.devtools.bench.serving import measure_serving
from fatsimd.devtools.bench.settings import SECTIONS, Settings
from fatsimd.devtools.bench.startup import measure_startup
from fatsimd.devtools.bench.subject import find_subjects

_SAMPLES_PER_LIMIT = 15  # a limit is a best case, so it needs more chances at a quiet moment


def check(settings: Settings) -> None:
    for section in set(settings.sections) - set(SECTIONS):
        raise ArgumentError(f"there is no section {section!r}; they are {', '.join(SECTIONS)}")
    for threads in settings.threads:
        thread_count(threads)
    for depth in settings.depths:
        whole("--depth", depth, 0)
    if not whole("--prompt", settings.prompt, 0) + whole("--generate", settings.generate, 0):
        raise ArgumentError("--prompt and --generate are both 0, which leaves nothing to measure")
    if "serve" in settings.sections:
        whole("--generate", settings.generate, 1)
    elif settings.peer_servers:
        raise ArgumentError("--peer-server is for the section serve; add that to --only")
    whole("--repetitions", settings.repetitions, 1)
    whole("--trial", settings.trial, 0)
    real("--seconds", settings.seconds, 0, 60 / _SAMPLES_PER_LIMIT)
    chosen_kernels(settings.kernels)


def measure(settings: Settings, report: Record) -> Iterator[str]:
    """Adds to the report, which is whole at every yield. What it yields says what comes next."""
    check(settings)
    sections = set(settings.sections)
    subjects = find_subjects(settings) if sections - {"kernels", "exact", "dsp", "exact-matmul"} else []
    threads = list(dict.fromkeys(settings.threads)) or [_native.info()["threads"]]
    # One thread shows what the others gain, and what that costs in CPU time.
    model_threads = threads if settings.threads else sorted({1, *threads})

    seconds = _SAMPLES_PER_LIMIT * settings.seconds
    if sections - {"startup", "serve", "exact", "dsp", "exact-matmul"}:
        yield "the machine's limits"
        for count in sorted({1, *threads} if "kernels" in sections else model_threads):
            raise_limits(report, measure_limits(count, seconds))
    if "kernels" in sections:
        yield "kernels"
        report["kernels"] += measure_kernels(settings, threads)
        if any(kernel["name"].startswith("matmul.f32.") for kernel in chosen_kernels(settings.kernels)):
            yield "float32 beside NumPy"
            report["blas"] += [measure_blas(count, settings.repetitions) for count in threads]
    for count in threads if "exact" in sections else ():
        yield f"exact functions, {count} thread{'s' * (count > 1)}"
        report["exact"] += measure_exact(count, settings.repetitions, settings.seconds)
    for count in threads if "exact-matmul" in sections else ():
        yield f"exact matrix products, {count} thread{'s' * (count > 1)}"
        report["exact_matmul"] += measure_exact_matmul(count, settings.repetitions)
    if "dsp" in sections:
        from fatsimd.devtools.bench.audio import jobs, timing  # which load the audio compiler

        for name in jobs.JOBS:
            yield f"audio: {name}"
            report["dsp"].append(timing.measure_job(name, settings.repetitions, settings.seconds))
    for subject in subjects:
        for depth in dict.fromkeys(settings.depths) if "model" in sections else ():
            where = subject.label + (f", {depth} deep" if depth else "")
            if settings.peers:
                yield f"{where}: the peers' flags"
            flags = choose_flags(subject, settings, max(model_threads), depth)
            for count in model_threads:
                yield f"{where}, {count} thread{'s' * (count > 1)}"
                raise_limits(report, measure_limits(count, seconds / 2, only="memory"))
                report["models"].append(measure_model(subject, settings, count, depth, flags))
        for count in threads if "startup" in sections else ():
            yield f"{subject.label}: start-up"
            report["startup"].append(measure_startup(subject, settings, count))
        for count in threads if "serve" in sections else ():
            yield f"{subject.label}: serving"
            report["serving"].append(measure_serving(subject, settings, count))
