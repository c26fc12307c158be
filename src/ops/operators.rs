//! The arithmetic operators, and sums of iterators.

use std::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Sub, SubAssign};
use std::sync::LazyLock;

use super::binary::{ADD, DIV, MUL, SUB};
use super::operand::{IntoInput, Operand, run_binary, try_update};
use super::unary::NEG;
use super::{or_refuse, same_dtype};
use crate::eager::{attrs, run};
use crate::error::OrPanic;
use crate::tensor::{Spec, Tensor};

/// Implements `+ - * /` and unary `-` with a type on the left of any operand, and on the right of an `f64` or a
/// `Complex<f64>`.
macro_rules! operators {
    (@scalar $scalar:ty, $type:ty, $Trait:ident $method:ident $OP:ident) => {
        impl $Trait<$type> for $scalar {
            type Output = Tensor;

            #[track_caller]
            #[inline]
            fn $method(self, right: $type) -> Tensor {
                run_binary(&$OP, self, right)
            }
        }
    };
    ($type:ty) => {
        operators!($type, Add add ADD, Sub sub SUB, Mul mul MUL, Div div DIV);

        impl Neg for $type {
            type Output = Tensor;

            #[track_caller]
            fn neg(self) -> Tensor {
                let dtype = IntoInput::dtype(&self);
                run(&NEG, [self.into_input(dtype)], attrs!())
            }
        }
    };
    ($type:ty, $($Trait:ident $method:ident $OP:ident),+) => {$(
        impl<Right: Operand> $Trait<Right> for $type {
            type Output = Tensor;

            #[track_caller]
            #[inline]
            fn $method(self, right: Right) -> Tensor {
                run_binary(&$OP, self, right)
            }
        }

        operators!(@scalar f64, $type, $Trait $method $OP);
        operators!(@scalar $crate::Complex<f64>, $type, $Trait $method $OP);
    )+};
}

pub(crate) use operators;

operators!(Tensor);
operators!(&Tensor);

macro_rules! assigning_operators {
    ($($Trait:ident $method:ident $OP:ident),+) => {$(
        /// Binds the name to a new tensor. Clones of the old one keep their values.
        impl<Right: Operand> $Trait<Right> for Tensor {
            #[track_caller]
            fn $method(&mut self, right: Right) {
                if right.beside_halves(Tensor::dtype(self)).is_some() {
                    return *self = run_binary(&$OP, &*self, right);
                }
                try_update(&$OP, self, right.into_input(Tensor::dtype(self)), &attrs!()).or_panic();
            }
        }
    )+};
}

assigning_operators!(AddAssign add_assign ADD, SubAssign sub_assign SUB, MulAssign mul_assign MUL, DivAssign div_assign DIV);

/// Adds tensors from left to right, and half floats in f32.
///
/// The sum of none is an f64 zero, which other sums pass over whatever their dtype,
/// so that parallel iterators can use it as their starting value.
impl<T: AsRef<Tensor>> std::iter::Sum<T> for Tensor {
    #[track_caller]
    fn sum<I: Iterator<Item = T>>(terms: I) -> Self {
        static EMPTY: LazyLock<Tensor> = LazyLock::new(|| Tensor::new(0.0));
        let mut terms = terms.filter(|term| term.as_ref().id() != EMPTY.id());
        let Some(mut total) = terms.next().map(|first| first.as_ref().clone()) else { return EMPTY.clone() };
        let dtype = total.dtype();
        for term in terms {
            let term = term.as_ref();
            if dtype.is_half() {
                or_refuse("Sum", &[term], same_dtype(&[&Spec::scalar(dtype), term.spec()]));
                total = total.widened() + term.widened();
            } else {
                total += term;
            }
        }
        total.rounded_to(dtype)
    }
}
