//! Functions of one number, for the inner loops of kernels.
//!
//! Those of `elementary` and `gaussian` have no branch and call nothing, so a plain loop over one inside
//! [`vectorized`](super::simd::vectorized) becomes vector code. They use no fused multiply-add, so every instruction
//! set gives the same bits. `tests.rs` states the error of each.

pub(crate) mod complex;
mod elementary;
mod gamma;
mod gaussian;
mod real;
pub(crate) mod special;
#[cfg(test)]
mod tests;

pub(crate) use elementary::{below, cos, exp, expm1, ln, log1p, sigmoid, silu, sin, softplus, tanh};
pub(crate) use gamma::{digamma, lgamma, polygamma};
pub(crate) use gaussian::{erf, erfc, gelu, gelu_slope, gelu_tanh, gelu_tanh_slope};
pub(crate) use real::Real;
