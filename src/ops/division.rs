//! Division that rounds down, and what it leaves over.

use super::Operand;
use super::decomposing::{formula, is};
use super::elementwise::{elementwise, wide};
use super::operand::run_binary;
use crate::eager::Op;
use crate::error::OrPanic;
use crate::kernels::math::Real;
use crate::tensor::{DType, Tensor};

elementwise! {
    FLOOR_DIVIDE "FloorDivide" _(x, y) slow: floor_divide(x, y), integers: divide_integers(wide(x), wide(y))[0] as T
        => .with_decomposition(formula!(|x, y| decompose(x, y).0));
    REMAINDER "Remainder" _(x, y) slow: remainder(x, y), integers: divide_integers(wide(x), wide(y))[1] as T
        => .with_decomposition(formula!(|x, y| decompose(x, y).1));
    REM "Rem" _(x, y) slow: x % y => .with_primitive(is!(Rem));
}

impl Tensor {
    /// The quotient rounded down, as Python's `//` gives it, for floats or integers. Its gradient is 0.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let x = Tensor::new([-7, 7]);
    /// assert_eq!((x.floor_divide(2), x.remainder(2)), (Tensor::new([-4, 3]), Tensor::new([1, 1])));
    /// ```
    ///
    /// # Panics
    /// If an integer divisor is 0.
    #[track_caller]
    pub fn floor_divide(&self, divisor: impl Operand) -> Tensor {
        self.divided(&FLOOR_DIVIDE, divisor)
    }

    /// What [`floor_divide`](Self::floor_divide) leaves over. It has the divisor's sign, unlike Rust's `%`.
    ///
    /// # Panics
    /// If an integer divisor is 0.
    #[track_caller]
    pub fn remainder(&self, divisor: impl Operand) -> Tensor {
        self.divided(&REMAINDER, divisor)
    }

    #[track_caller]
    fn divided(&self, op: &'static Op, divisor: impl Operand) -> Tensor {
        if !self.dtype().is_integer() || divisor.literal().is_some_and(|value| value != 0.0) {
            return run_binary(op, self, divisor);
        }
        let divisor = divisor.into_input(self.dtype()).into_owned();
        run_binary(op, self, divisor.require(divisor.ne(0), "an integer divisor must not be 0").or_panic())
    }
}

/// Whether a quotient that was rounded toward zero, and left `rest`, is above the true one.
fn is_rounded_up<T: PartialOrd + Default>(rest: T, y: T) -> bool {
    rest != T::default() && (rest < T::default()) != (y < T::default())
}

fn remainder<T: Real>(x: T, y: T) -> T {
    let rest = x % y;
    if is_rounded_up(rest, y) { rest + y } else { rest }
}

/// Flooring `x / y` would be wrong where that rounds up to a whole number, as 1 / 0.1 does.
fn floor_divide<T: Real>(x: T, y: T) -> T {
    match x % y {
        rest if rest.is_nan() => x / y,
        rest => ((x - rest) / y).round() - T::of(is_rounded_up(rest, y).into()),
    }
}

/// The quotient and the remainder. The methods refuse a divisor of 0; an op that is run by name gives zeros.
fn divide_integers(x: i64, y: i64) -> [i64; 2] {
    if y == 0 {
        return [0, 0];
    }
    let (quotient, rest) = (x.wrapping_div(y), x.wrapping_rem(y));
    if is_rounded_up(rest, y) { [quotient - 1, rest + y] } else { [quotient, rest] }
}

fn decompose(x: &Tensor, y: &Tensor) -> (Tensor, Tensor) {
    let rounded_down = |quotient: Tensor, rest: &Tensor, y: &Tensor| {
        let is_above = rest.ne(0).logical_and(rest.lt(0).ne(y.lt(0)));
        (quotient - is_above.cast(y.dtype()), is_above.select(rest + y, rest))
    };
    if x.dtype().is_float() {
        let rest = run_binary(&REM, x, y);
        let (quotient, remainder) = rounded_down(((x - &rest) / y).round(), &rest, y);
        return (rest.is_nan().select(x / y, quotient), remainder);
    }
    // An f64 gives the leading bits of the quotient, and then the others from what those leave over.
    let (dividend, divisor) = (x.cast(DType::I64), y.eq(0).select(1, y).cast(DType::I64));
    let nearest = |rest: &Tensor| (rest.cast(DType::F64) / divisor.cast(DType::F64)).round().cast(DType::I64);
    let leading = nearest(&dividend);
    let quotient = nearest(&(&dividend - &leading * &divisor)) + leading;
    let rest = dividend - &quotient * &divisor;
    let (quotient, remainder) = rounded_down(quotient, &rest, &divisor);
    (y.eq(0).select(0, quotient.cast(x.dtype())), remainder.cast(x.dtype()))
}
