//! The gradient for `x + iy` is `∂/∂x + i ∂/∂y`, so that of a holomorphic op is `g` times the conjugate of its slope.

use super::pointwise::NOTHING;
use super::{Rules, Saves};
use crate::ops::complex::*;
use crate::tensor::Tensor;

pub(super) fn register(rules: &mut Rules) {
    rules.binary(&COMPLEX, (NOTHING, |g, _, _| g.real()), (NOTHING, |g, _, _| g.imag()));
    rules.unary(&REAL, NOTHING, |g, _| Tensor::complex(g, 0.0));
    rules.unary(&IMAG, NOTHING, |g, _| Tensor::complex(0.0, g));
    rules.unary(&CONJ, NOTHING, |g, _| g.conj());
    rules.add(&MODULUS, Saves::INPUTS, |b| [b.input(0).sign() * Tensor::complex(b.take_upstream(), 0.0)]);
}

/// `z / |z|` only turns, so all that counts of `g` is its part at right angles to `z`. At 0 nothing does.
pub(super) fn through_direction(g: &Tensor, z: &Tensor) -> Tensor {
    let (direction, length) = (z.sign(), z.abs());
    Tensor::complex(0.0, (g * direction.conj()).imag() / length.eq(0.0).select(1.0, length)) * direction
}

/// `g w zʷ⁻¹`, which is 0 for `0⁰`.
pub(super) fn through_base(g: Tensor, z: &Tensor, w: &Tensor) -> Tensor {
    g * z.pow(z.eq(0.0).logical_and(w.eq(0.0)).select(w, w - 1.0)) * w
}

/// `g zʷ log z`. A power that vanishes outruns its logarithm.
pub(super) fn through_exponent(g: Tensor, z: &Tensor, w: &Tensor) -> Tensor {
    g * z.pow(w) * z.eq(0.0).logical_and(w.real().ge(0.0)).select(1.0, z).log()
}

/// `1 / sqrt(1 + z)`. Adding 1 would turn an imaginary -0 into 0, which is the other side of the cut.
pub(super) fn rsqrt1p(z: &Tensor) -> Tensor {
    (z - -1.0).rsqrt()
}
