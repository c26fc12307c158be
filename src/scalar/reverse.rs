//! Reverse mode.

use ndarray::Array2;

use super::Real;
use super::active::{Active, Derivative};
use super::tape::{Id, Tape};

/// A number whose ops are recorded on a tape, for [`grad`], [`vjp`] and [`jacobian`].
///
/// It is `Copy`, and over `f64` 16 bytes large. An op takes at most 32 bytes of the tape, its adjoint included.
///
/// # Panics
/// Computing with one panics once the closure that it was given to has returned, on another thread, or together with
/// one of another tape. A constant belongs to no tape.
pub type Reverse<T = f64> = Active<T, Taped<T>>;

/// A number's place on a tape, unless it is a constant.
#[derive(Clone, Copy)]
pub struct Taped<T>(Option<Id<T>>);

impl<T: Real> Derivative<T> for Taped<T> {
    const TAPES: usize = 1;

    #[inline(always)]
    fn none() -> Self {
        Self(None)
    }

    #[inline(always)]
    fn is_none(&self) -> bool {
        self.0.is_none()
    }

    #[inline(always)]
    fn unchanged(self) -> Self {
        if let Some(id) = self.0 {
            id.check();
        }
        self
    }

    #[inline(always)]
    fn scaled(self, slope: T) -> Self {
        let Some(id) = self.0 else { return self };
        Self(Some(id.unary(slope)))
    }

    #[inline(always)]
    fn combined(self, slope: T, other: Self, other_slope: T) -> Self {
        let (Some(id), Some(other)) = (self.0, other.0) else { unreachable!("neither is a constant") };
        Self(Some(id.binary(slope, other, other_slope)))
    }
}

#[inline]
fn record<T: Real, R>(at: &[T], function: impl FnOnce(&[Reverse<T>]) -> R) -> (Tape<T>, R) {
    Tape::record(at.len(), |id| {
        let input = |(index, &primal)| Active { primal, derivative: Taped(Some(id(index))) };
        function(&at.iter().enumerate().map(input).collect::<Vec<_>>())
    })
}

/// The same for several outputs. An iterator may compute as it goes, so it is run on the tape.
fn record_all<T: Real, R: IntoIterator<Item = Reverse<T>>>(
    at: &[T],
    function: impl FnOnce(&[Reverse<T>]) -> R,
) -> (Tape<T>, Vec<Reverse<T>>) {
    record(at, |x| function(x).into_iter().collect())
}

/// The gradient of `function` at a point, by reverse mode.
///
/// ```
/// use gradtape::scalar::grad;
///
/// assert_eq!(grad(&[3.0, 2.0], |x| x[0] * x[0] * x[1]), [12.0, 9.0]);
/// ```
pub fn grad<T: Real>(at: &[T], function: impl FnOnce(&[Reverse<T>]) -> Reverse<T>) -> Vec<T> {
    value_and_grad(at, function).1
}

/// What `function` returns at a point, and its [`grad`].
pub fn value_and_grad<T: Real>(at: &[T], function: impl FnOnce(&[Reverse<T>]) -> Reverse<T>) -> (T, Vec<T>) {
    let ((mut tape, output), mut gradient) = (record(at, function), Vec::with_capacity(at.len()));
    tape.sweep(output.derivative.0.map(|id| (id, T::one())).into_iter(), &mut gradient);
    (output.primal, gradient)
}

/// What `function` returns at a point, and `seeds` times its Jacobian, by one reverse pass.
///
/// # Panics
/// Unless there is a seed for each output.
#[track_caller]
pub fn vjp<T: Real, R: IntoIterator<Item = Reverse<T>>>(
    at: &[T],
    seeds: &[T],
    function: impl FnOnce(&[Reverse<T>]) -> R,
) -> (Vec<T>, Vec<T>) {
    let ((mut tape, outputs), mut gradient) = (record_all(at, function), Vec::with_capacity(at.len()));
    assert!(seeds.len() == outputs.len(), "there are {} seeds for {} outputs", seeds.len(), outputs.len());
    tape.sweep(outputs.iter().zip(seeds).filter_map(|(y, &seed)| Some((y.derivative.0?, seed))), &mut gradient);
    (outputs.iter().map(|y| y.primal).collect(), gradient)
}

/// The Jacobian of `function` at a point, with a row for each output.
///
/// The closure runs once, and then comes a reverse pass for each output. With more outputs than inputs,
/// [`Dual::jacobian`](Active::jacobian) is faster.
///
/// ```
/// use gradtape::{ndarray::array, scalar::jacobian};
///
/// assert_eq!(jacobian(&[2.0, 3.0], |x| [x[0] * x[1], -x[1]]), array![[3.0, 2.0], [0.0, -1.0]]);
/// ```
pub fn jacobian<T: Real, R: IntoIterator<Item = Reverse<T>>>(
    at: &[T],
    function: impl FnOnce(&[Reverse<T>]) -> R,
) -> Array2<T> {
    let (mut tape, outputs) = record_all(at, function);
    let mut rows = Vec::with_capacity(outputs.len() * at.len());
    for output in &outputs {
        tape.sweep(output.derivative.0.map(|id| (id, T::one())).into_iter(), &mut rows);
    }
    Array2::from_shape_vec((outputs.len(), at.len()), rows).expect("each sweep gives a row")
}
