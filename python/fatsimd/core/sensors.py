"""The clock, temperature and energy, where the system shows them. Only Linux does without privileges."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

# Other sensors are on disks, batteries and radios, whose heat does not slow a kernel.
_CPU_SENSORS = ("coretemp", "k10temp", "zenpower", "x86_pkg_temp", "cpu", "soc")


@dataclass(frozen=True)
class Reading:
    value: float | None
    reason: str | None = None  # why there is no value


def clock_mhz(root: Path = Path("/")) -> Reading:
    """The clock of the fastest core, which is a busy one. It comes from cpufreq, because in a virtual
    machine /proc/cpuinfo shows only a constant."""
    files = root.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq")
    return _read(files, "clock (cpufreq)", lambda kilohertz: max(kilohertz) / 1e3)


def temperature_celsius(root: Path = Path("/")) -> Reading:
    """The reading of the CPU's hottest sensor."""
    chips = _named(root.glob("sys/class/hwmon/hwmon*/name"), _CPU_SENSORS)
    zones = _named(root.glob("sys/class/thermal/thermal_zone*/type"), _CPU_SENSORS)
    files = [file for chip in chips for file in chip.glob("temp*_input")] + [zone / "temp" for zone in zones]
    return _read(files, "CPU temperature (hwmon or a thermal zone)", lambda millis: max(millis) / 1e3)


def energy_joules(root: Path = Path("/")) -> Reading:
    """A counter over all CPU packages. It wraps, so a negative difference is no measurement."""
    packages = _named(root.glob("sys/class/powercap/intel-rapl:*/name"), ("package",))
    files = (package / "energy_uj" for package in packages)
    return _read(files, "energy counter (RAPL)", lambda microjoules: sum(microjoules) / 1e6)


def _named(labels: Iterable[Path], prefixes: tuple[str, ...]) -> list[Path]:
    """The folders whose label begins with one of the prefixes."""
    folders = []
    for label in labels:
        with contextlib.suppress(OSError):
            if label.read_text(errors="replace").lower().startswith(prefixes):
                folders.append(label.parent)
    return folders


def _read(files: Iterable[Path], what: str, combine: Callable[[list[int]], float]) -> Reading:
    numbers, reason = [], f"the system shows no {what}"
    for file in files:
        try:
            numbers.append(int(file.read_bytes()))
        except OSError as error:
            reason = f"{file} cannot be read ({error.strerror})"
        except ValueError:
            reason = f"{file} does not hold a number"
    return Reading(combine(numbers)) if numbers else Reading(None, reason)
