"""Writes science.jsonl.gz: complex arithmetic, transforms, matrix and special functions, each stated in PyTorch.

A complex tensor is a pair of inputs or outputs here, its real and imaginary parts, so no case depends on a convention
for complex gradients.
"""

import random
from collections.abc import Callable, Iterator

import torch
from oracle import FUNCTIONS, case, refusal, write
from oracle import noise as r


def on_pairs(function: Callable) -> Callable:
    def call(*parts: torch.Tensor, **attrs: object) -> object:
        y = function(*(torch.complex(re, im) for re, im in zip(parts[::2], parts[1::2])), **attrs)
        return (y.resolve_conj().real, y.resolve_conj().imag) if y.is_complex() else y

    return call


def parts(z: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return z.real, z.imag


SCIENCE = {
    "complex_unary": on_pairs(lambda z, op: getattr(torch, op)(z)),
    "complex_binary": on_pairs(lambda a, b, op: getattr(torch, op)(a, b)),
    "complex_solve": on_pairs(torch.linalg.solve),
    "complex_inverse": on_pairs(torch.linalg.inv),
    "complex_det": on_pairs(torch.linalg.det),
    "complex_eigvalsh": on_pairs(lambda a: torch.linalg.eigvalsh((a + a.mH) / 2)),
    "complex_svdvals": on_pairs(torch.linalg.svdvals),
    "complex_expm": on_pairs(torch.linalg.matrix_exp),
    "fft": on_pairs(lambda z, axes: torch.fft.fftn(z, dim=axes)),
    "ifft": on_pairs(lambda z, axes: torch.fft.ifftn(z, dim=axes)),
    "rfft": lambda x, axes: parts(torch.fft.rfftn(x, dim=axes)),
    "irfft": on_pairs(lambda z, axes, sizes: torch.fft.irfftn(z, s=sizes, dim=axes)),
    "expm": torch.linalg.matrix_exp,
    "pinv": torch.linalg.pinv,
    "kron": torch.kron,
    "cross": torch.linalg.cross,
    "trace": lambda a: a.diagonal(0, -2, -1).sum(-1),
    "diff": lambda x, axis: x.diff(dim=axis),
    "logcumsumexp": lambda x, axis: x.logcumsumexp(axis),
    "searchsorted": lambda ordered, x: torch.searchsorted(ordered.detach(), x.detach()),
    "remainder": torch.remainder,
    "floor_divide": torch.floor_divide,
    "log10": torch.log10,
    "log_ndtr": torch.special.log_ndtr,
    "ndtri": torch.special.ndtri,
    "erfinv": torch.erfinv,
    "i0e": torch.special.i0e,
    "i1e": torch.special.i1e,
}
FUNCTIONS.update(SCIENCE)


def c(name: str, *inputs: torch.Tensor, order: int = 2, **attrs: object) -> dict:
    return case(name, inputs, attrs, order)


def sizes(rank: int, low: int = 1, high: int = 5) -> tuple[int, ...]:
    return tuple(random.randint(low, high) for _ in range(rank))


def pair(shape: tuple[int, ...], low: float = -1.0, high: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
    return r(shape, low, high), r(shape, low, high)


def science() -> Iterator[dict]:
    shape, batch, n = sizes(random.randint(0, 3)), sizes(random.randint(0, 1), 1, 3), random.randint(1, 5)
    for op in "exp log sqrt sin cos tanh reciprocal conj square abs angle".split():
        yield c("complex_unary", r(shape, 0.3, 1.5) * random.choice([1, -1]), r(shape, 0.1, 1.0) * random.choice([1, -1]), op=op)
    for op in "add sub mul div pow".split():
        yield c("complex_binary", *pair(shape, 0.4, 1.4), *pair(shape[1:], 0.4, 1.4), op=op)
    yield c("complex_binary", *pair((*batch, 3, n)), *pair((n, 4)), op="matmul")
    square, spread = (*batch, n, n), torch.arange(1, n + 1).diag() * 2.0
    re, im = r(square, -0.4, 0.4) + spread, r(square, -0.4, 0.4)
    yield c("complex_solve", re, im, *pair((*batch, n, 2)))
    yield from (c(f"complex_{name}", re, im) for name in ("inverse", "eigvalsh", "svdvals"))
    yield from (c(f"complex_{name}", *pair(square)) for name in ("det", "expm"))
    yield from (c("expm", a) for a in (r(square), r(square) * 0, torch.eye(n, dtype=torch.float64)))
    tall = torch.cat([re, r((*batch, 2, n))], -2)
    yield from (c("pinv", tall), c("pinv", tall.mT), c("trace", r(square)), c("kron", r(sizes(2)), r(sizes(2))))

    signal = (*sizes(2, 1, 4), random.choice([1, 2, 7, 12, 16, 17, 30]))
    for axes in ([-1], [0], [1, 2]):
        yield from (c(name, *pair(signal), axes=axes) for name in ("fft", "ifft"))
        yield c("rfft", r(signal), axes=axes)
        half = list(signal)
        half[axes[-1]] = half[axes[-1]] // 2 + 1
        yield c("irfft", *pair(tuple(half)), axes=axes, sizes=[signal[axis] for axis in axes])

    axis = random.randint(-3, 2)
    yield from (c("diff", r(signal), axis=axis), c("logcumsumexp", r(signal) * 5, axis=axis))
    yield c("cross", r((*shape, 3)), r((*shape, 3)))
    yield c("searchsorted", torch.randint(9, (7,)).sort().values.double(), torch.randint(-1, 10, shape).double())
    divisor = torch.tensor(random.choices([-3, -2, 2, 5], k=6))
    yield from (c(name, torch.randint(-20, 20, (2, 6)), divisor) for name in ("remainder", "floor_divide"))
    yield c("remainder", torch.randint(-20, 20, (2, 6)).double() + 0.25, divisor.double())
    domains = {"log10": (0.1, 9), "log_ndtr": (-9, 6), "ndtri": (0.05, 0.95), "erfinv": (-0.9, 0.9), "i0e": (0.2, 20), "i1e": (0.2, 20)}
    yield from (c(name, r(signal, *domain)) for name, domain in domains.items())
    yield refusal("expm", [r((n, n + 1))], {})
    yield refusal("floor_divide", [torch.tensor([1, 2]), torch.tensor([1, 0])], {})


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    write("science.jsonl.gz", [row for _ in range(3) for row in science()])
