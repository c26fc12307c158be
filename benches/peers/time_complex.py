"""The workloads of `benches/complex.rs`, in PyTorch."""

from collections.abc import Callable

import torch
from timing import Step, arguments, report

IMAGES = (16, 256, 256)
MATRIX = (512, 512)


def workload(
    name: str, function: Callable[..., torch.Tensor], shapes: list[tuple[int, ...]], dtype: torch.dtype
) -> Callable[[], Step]:
    def build() -> Step:
        inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        seed = function(*inputs).detach()
        return lambda: torch.autograd.grad(function(*inputs), inputs, seed)

    build.__name__ = name
    return build


def magnitudes(z: torch.Tensor) -> torch.Tensor:
    return (torch.fft.fft2(z).abs() - 1).square().sum()


def workloads(suffix: str, dtype: torch.dtype) -> list[Callable[[], Step]]:
    return [
        workload(f"fft_{suffix}", torch.fft.fft2, [IMAGES], dtype),
        workload(f"rfft_{suffix}", torch.fft.rfft2, [IMAGES], dtype.to_real()),
        workload(f"magnitudes_{suffix}", magnitudes, [IMAGES], dtype),
        workload(f"product_{suffix}", torch.matmul, [MATRIX, MATRIX], dtype),
    ]


if __name__ == "__main__":
    report("pytorch", workloads("c64", torch.complex64) + workloads("c128", torch.complex128), arguments())
