//! Comparisons, logic, and choosing by a condition.

use super::Operand;
use super::decomposing::{formula, is};
use super::elementwise::elementwise;
use crate::eager::facts::Linearity;
use crate::eager::pointwise::{Pointwise, Signature};
use crate::eager::{Op, Primitive, attrs, run};
use crate::kernels::loops::{scalar_loop, vector_loop};
use crate::tensor::{DType, Spec, Tensor};

elementwise! {
    /// `self == other`, element by element. The operator `==` compares whole tensors.
    EQ "Equal" eq(x, other) -> bool cheap: x == other, integers: x == other, bools: x == other
        => .with_primitive(is!(Compare(Equal)))
        .on_complex(formula!(|z, w| z.real().eq(w.real()).logical_and(z.imag().eq(w.imag()))));
    /// `self != other`, element by element.
    NE "NotEqual" ne(x, other) -> bool cheap: x != other, integers: x != other, bools: x != other
        => .with_primitive(is!(Compare(NotEqual)))
        .on_complex(formula!(|z, w| z.eq(w).logical_not()));
    /// `self < other`, element by element.
    LT "Less" lt(x, other) -> bool cheap: x < other, integers: x < other, bools: x < other
        => .with_primitive(is!(Compare(Less)));
    /// `self <= other`, element by element.
    LE "LessEqual" le(x, other) -> bool cheap: x <= other, integers: x <= other, bools: x <= other
        => .with_primitive(is!(Compare(LessEqual)));
    /// `self > other`, element by element.
    GT "Greater" gt(x, other) -> bool cheap: x > other, integers: x > other, bools: x > other
        => .with_primitive(is!(Compare(Greater)));
    /// `self >= other`, element by element.
    GE "GreaterEqual" ge(x, other) -> bool cheap: x >= other, integers: x >= other, bools: x >= other
        => .with_primitive(is!(Compare(GreaterEqual)));
    /// Which elements are NaN.
    IS_NAN "IsNan" is_nan(_x) -> bool cheap: _x.is_nan(), integers: false, bools: false
        => .with_decomposition(formula!(|x| x.ne(x)))
        .on_complex(formula!(|z| z.ne(z)));
    /// Which elements are neither NaN nor infinite.
    IS_FINITE "IsFinite" is_finite(_x) -> bool cheap: _x.is_finite(), integers: true, bools: true
        => .with_decomposition(formula!(|x| if x.dtype().is_float() { x.abs().lt(f64::INFINITY) } else { x.eq(x) }))
        .on_complex(formula!(|z| z.real().is_finite().logical_and(z.imag().is_finite())));
    /// Where both are true, or not zero.
    LOGICAL_AND "LogicalAnd" logical_and(x, other) -> bool
        cheap: (x != 0.0) & (other != 0.0), integers: (x != 0) & (other != 0), bools: x & other
        => .with_primitive(|x, _| of_bools(x[0], Primitive::And))
        .with_decomposition(formula!(|x, y| x.ne(0).logical_and(y.ne(0))));
    /// Where either is true, or not zero.
    LOGICAL_OR "LogicalOr" logical_or(x, other) -> bool
        cheap: (x != 0.0) | (other != 0.0), integers: (x != 0) | (other != 0), bools: x | other
        => .with_primitive(|x, _| of_bools(x[0], Primitive::Or))
        .with_decomposition(formula!(|x, y| x.ne(0).logical_or(y.ne(0))));
    /// Where it is false, or zero.
    LOGICAL_NOT "LogicalNot" logical_not(x) -> bool cheap: x == 0.0, integers: x == 0, bools: x ^ 1
        => .with_primitive(|x, _| of_bools(x[0], Primitive::Not))
        .with_decomposition(formula!(|x| x.eq(0)));
}

pub(crate) static SELECT: Op = {
    let mut loops = [None; DType::ALL.len()];
    let mut index = 0;
    while index < loops.len() {
        loops[index] = match DType::ALL[index].size() {
            8 if DType::ALL[index].is_complex() => {
                Some(scalar_loop!(|condition: u8, x: [u32; 2], y: [u32; 2]| -> [u32; 2] { [y, x][condition as usize] }))
            }
            16 => {
                Some(scalar_loop!(|condition: u8, x: [u64; 2], y: [u64; 2]| -> [u64; 2] { [y, x][condition as usize] }))
            }
            1 => Some(vector_loop!(|condition: u8, x: u8, y: u8| -> u8 { if condition != 0 { x } else { y } })),
            4 => Some(vector_loop!(|condition: u8, x: u32, y: u32| -> u32 { if condition != 0 { x } else { y } })),
            8 => Some(vector_loop!(|condition: u8, x: u64, y: u64| -> u64 { if condition != 0 { x } else { y } })),
            _ => None,
        };
        index += 1;
    }
    Op::pointwise("Select", 3, Pointwise { loops, signature: Signature::Choice, cost: 1 })
        .built_in()
        .linear(Linearity::Joint)
}
.with_primitive(is!(Select));

impl Tensor {
    /// `if_true` where this bool tensor is true, and `if_false` elsewhere: NumPy's `where`.
    ///
    /// Both branches are differentiated, so a NaN gradient in the one not chosen still spreads. Use
    /// [`with_strong_zeros`](crate::with_strong_zeros), or make its input safe:
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (tape, x) = (GradientTape::new(), Tensor::new([-1.0, 4.0]));
    /// tape.watch(&x);
    /// let positive = x.gt(0.0);
    /// let y = positive.select(positive.select(&x, 1.0).sqrt(), 0.0);
    /// assert_eq!(tape.gradient(&y, &x)?.to_vec::<f64>(), [0.0, 0.25]);
    /// # Ok::<(), gradtape::Error>(())
    /// ```
    #[track_caller]
    pub fn select(&self, if_true: impl Operand, if_false: impl Operand) -> Tensor {
        let is_narrower = !if_true.dtype().is_differentiable() || if_false.dtype().is_complex();
        let follows = if_true.is_scalar() && (!if_false.is_scalar() || is_narrower);
        let dtype = if follows { if_false.dtype() } else { if_true.dtype() };
        run(&SELECT, [self.into(), if_true.into_input(dtype), if_false.into_input(dtype)], attrs!())
    }
}

fn of_bools(x: &Spec, primitive: Primitive) -> Option<Primitive> {
    (x.dtype() == DType::Bool).then_some(primitive)
}
