//! Gradient descent, and a choice between the two modes, for the problems that nest derivatives.

use gradtape::scalar::{Dual, Real, Reverse, grad};

/// A way to take gradients of functions of `T`.
pub trait Mode {
    type Scalar<T: Real>: Real;

    fn constant<T: Real>(value: T) -> Self::Scalar<T>;

    fn grad<T: Real>(at: &[T], function: impl Fn(&[Self::Scalar<T>]) -> Self::Scalar<T>) -> Vec<T>;
}

pub struct Forward;
pub struct Backward;

impl Mode for Forward {
    type Scalar<T: Real> = Dual<2, T>;

    fn constant<T: Real>(value: T) -> Dual<2, T> {
        Dual::constant(value)
    }

    fn grad<T: Real>(at: &[T], function: impl Fn(&[Dual<2, T>]) -> Dual<2, T>) -> Vec<T> {
        Dual::grad(at, function)
    }
}

impl Mode for Backward {
    type Scalar<T: Real> = Reverse<T>;

    fn constant<T: Real>(value: T) -> Reverse<T> {
        Reverse::constant(value)
    }

    fn grad<T: Real>(at: &[T], function: impl Fn(&[Reverse<T>]) -> Reverse<T>) -> Vec<T> {
        grad(at, function)
    }
}

/// A local minimum. The rate halves after a step that fails, and doubles after ten that succeed.
pub fn argmin<T: Real>(start: &[T], function: impl Fn(&[T]) -> T, gradient: impl Fn(&[T]) -> Vec<T>) -> Vec<T> {
    const TOLERANCE: f64 = 1e-5;
    let (mut x, mut value, mut slope) = (start.to_vec(), function(start), gradient(start));
    let (mut rate, mut successes) = (1e-5, 0);
    loop {
        let steepness = slope.iter().map(|it| it.value().powi(2)).sum::<f64>().sqrt();
        if steepness <= TOLERANCE || rate * steepness <= TOLERANCE || !steepness.is_finite() {
            return x;
        }
        let next: Vec<T> = x.iter().zip(&slope).map(|(&x, &slope)| x - slope * rate).collect();
        let next_value = function(&next);
        if next_value < value {
            (slope, value, x, successes) = (gradient(&next), next_value, next, successes + 1);
        } else {
            (rate, successes) = (rate / 2.0, 0);
        }
        if successes == 10 {
            (rate, successes) = (rate * 2.0, 0);
        }
    }
}
