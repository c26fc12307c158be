//! Second derivatives, by forward mode over reverse mode.

use ndarray::Array2;

use super::{Dual, Real, Reverse, grad, jvp};

/// The second derivatives of `function` at a point. The closure runs once for every four inputs.
///
/// ```
/// use gradtape::{ndarray::array, scalar::hessian};
///
/// assert_eq!(hessian(&[3.0, 2.0], |x| x[0] * x[0] * x[1]), array![[4.0, 6.0], [6.0, 0.0]]);
/// ```
pub fn hessian<T: Real>(
    at: &[T],
    mut function: impl FnMut(&[Reverse<Dual<4, T>>]) -> Reverse<Dual<4, T>>,
) -> Array2<T> {
    Dual::jacobian(at, |x| grad(x, &mut function))
}

/// The Hessian of `function` at a point times `direction`, at a few times the cost of the gradient.
///
/// # Panics
/// Unless `direction` is as long as the point.
#[track_caller]
pub fn hvp<T: Real>(
    at: &[T],
    direction: &[T],
    function: impl FnOnce(&[Reverse<Dual<1, T>>]) -> Reverse<Dual<1, T>>,
) -> Vec<T> {
    jvp(at, direction, |x| grad(x, function)).1
}
