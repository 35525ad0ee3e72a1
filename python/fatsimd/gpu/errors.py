"""How a device can fail."""

from fatsimd._errors import Error, OutOfMemoryError, UnsupportedError


class DeviceError(Error):
    """A GPU cannot do the work. The CPU still can."""

    reason = "device_error"  # for receipts and events


class NoDeviceError(DeviceError, UnsupportedError):
    """The package, the driver or a fitting device is missing."""

    reason = "no_device"


class CompileError(DeviceError):
    """The driver's compiler refused a kernel."""

    reason = "compile_failed"


class DeviceMemoryError(DeviceError, OutOfMemoryError):
    """The device refused the memory."""

    reason = "out_of_memory"


class NotSupportedError(DeviceError, UnsupportedError):
    """The vendor's library has no kernel for this work on this device."""

    reason = "not_supported"


class DeviceLostError(DeviceError):
    """The device failed while it worked."""

    reason = "device_lost"


def first_error(log: object) -> str:
    lines = [line.strip() for line in str(log).splitlines() if line.strip()] or ["no message"]
    return next((line for line in lines if "error" in line), lines[0])[:300]
