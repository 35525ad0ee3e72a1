"""GPUs' peak figures, without sparsity, and the kernels that the paper projects. Nothing is measured."""

from fatsimd.devtools.tme.model import Device, Emulation, Figure, Kernel, gemm

_PAPER = "S. Matsuoka, FP8 is All You Need (Part 1), arXiv:2606.06510v1"
_H100 = "https://glennklockwood.com/garden/processors/h100"
_B200 = "https://datacrunch.io/blog/nvidia-b300-vs-b200-complete-gpu-comparison-to-date"
_B300 = "https://glennklockwood.com/garden/processors/B300"
_RUBIN = "https://techbriefly.com/2026/01/19/nvidia-rubin-gpus-200-teraflops-fp64-from-software-emulation/"

DEVICES = {
    "h100": Device(
        "H100",
        float64=Figure(66.9e12, f"SXM5, on the tensor cores: {_H100}"),
        narrow=Figure(1978.9e12, f"fp8: {_H100}"),
        bandwidth=Figure(3.35e12, _H100),
    ),
    "b200": Device(
        "B200",
        float64=Figure(37e12, _B200),
        narrow=Figure(4500e12, f"fp8: {_B200}"),
        bandwidth=Figure(7.7e12, _B200),
    ),
    "b300": Device(
        "B300",
        float64=Figure(1.3e12, f"as quoted by the abstract of {_PAPER}"),
        narrow=Figure(5000e12, f"fp8, a 72nd of a GB300 NVL72 rack's 360 PFLOPS: {_B300}"),
        bandwidth=Figure(8e12, _B300),
    ),
    "r200": Device(
        "Rubin R200",
        float64=Figure(33e12, _RUBIN),
        narrow=Figure(4000e12, f"not a vendor's figure: derived from the 400 TFLOPS at alpha 10 of {_PAPER}"),
        bandwidth=Figure(22e12, f"not a vendor's figure: as assumed by the projections of {_PAPER}"),
    ),
}

PAPER = Emulation("the paper", alpha=10)

# The last three intensities are those that the paper's projections imply. GEMV's is generous: eight
# vectors make 16 operations for each 8 bytes of a float64 matrix, which is 2.
KERNELS = (
    gemm(8192),
    Kernel("GEMV, batch 8", 4, 2 * 8192),
    Kernel("7-point stencil", 0.5, 14),
    Kernel("SpMV", 0.2, 14),
)
