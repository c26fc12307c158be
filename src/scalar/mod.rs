//! Derivatives of plain Rust code, written for any [`Float`].
//!
//! ```
//! use gradtape::scalar::{self, Float};
//!
//! fn length<T: Float>(x: &[T]) -> T {
//!     x.iter().fold(T::zero(), |sum, &x| sum + x * x).sqrt()
//! }
//!
//! assert_eq!(length(&[0.0, 2.0]), 2.0);
//! assert_eq!(scalar::grad(&[0.0, 2.0], length), [0.0, 1.0]);
//! assert_eq!(scalar::hvp(&[0.0, 2.0], &[1.0, 1.0], length), [0.5, 0.0]);
//! ```
//!
//! The functions here call your closure with [`Reverse`] or [`Dual`] numbers in place of `f64`. Their point may itself
//! be made of such numbers, so calls nest. [`ScalarOp`] makes such code an op on tensors.

mod active;
mod float;
mod forward;
mod incomplete;
#[cfg(feature = "nalgebra")]
mod linear_algebra;
mod numbers;
pub(crate) mod op;
mod operators;
mod real;
mod reverse;
mod second_order;
mod special;
mod tape;

pub use active::Active;
pub use forward::{Dual, derivative, jvp};
pub use num_traits::Float;
pub use op::{ScalarFunction, ScalarOp};
pub use real::Real;
pub use reverse::{Reverse, grad, jacobian, value_and_grad, vjp};
pub use second_order::{hessian, hvp};
