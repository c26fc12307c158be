use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::pointwise::{FIRST, INPUTS, NOTHING, SECOND};
use super::{Contribution, Rules, complex};
use crate::ops::binary::*;
use crate::ops::operand::run_binary;
use crate::tensor::Tensor;

const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

#[rustfmt::skip]
pub(super) fn register(rules: &mut Rules) {
    rules.binary(&ADD, (NOTHING, |g, _, _| g), (NOTHING, |g, _, _| g));
    rules.binary(&SUB, (NOTHING, |g, _, _| g), (NOTHING, |g, _, _| -g));
    rules.binary(&MUL, (SECOND, |g, _, y| g * y), (FIRST, |g, x, _| g * x));
    rules.composed_binary(&DIV, (SECOND, |g, _, y| g / y), (INPUTS, |g, x, y| -g * (x / y) / y));
    rules.composed_binary(&POW,
        (INPUTS, through_base),
        (INPUTS, through_exponent));
    rules.binary(&MAXIMUM, (INPUTS, |g, x, y| share_unless_less(g, x, y)), (INPUTS, |g, x, y| share_unless_less(g, y, x)));
    rules.binary(&MINIMUM, (INPUTS, |g, x, y| share_unless_less(g, y, x)), (INPUTS, |g, x, y| share_unless_less(g, x, y)));
    rules.composed_binary(&ATAN2,
        (INPUTS, |g, y, x| Ray::to(x, y).over_radius_squared(g)),
        (INPUTS, |g, y, x| Ray::to(y, x).over_radius_squared(-g)));
    rules.composed_binary(&HYPOT, (INPUTS, |g, x, y| g * Ray::to(x, y).cosine()), (INPUTS, |g, x, y| g * Ray::to(y, x).cosine()));
    rules.composed_binary(&LOGADDEXP, (INPUTS, |g, x, y| g * share_of_exp(x, y)), (INPUTS, |g, x, y| g * share_of_exp(y, x)));
    rules.composed_binary(&XLOGY,
        (INPUTS, |g, x, y| g * x.eq(0.0).logical_and(y.le(0.0)).select(1.0, y).log()),
        (INPUTS, |g, x, y| g * (x / both_zero(x, y).select(1.0, y))));
    rules.binary(&LEAKY_RELU,
        (INPUTS, |g, x, slope| g * x.gt(0.0).select(1.0, slope)),
        (FIRST, |g, x, _| g * negative_part(x)));
    rules.composed_binary(&ELU,
        (INPUTS, |g, x, alpha| g * x.gt(0.0).select(1.0, negative_part(x).exp() * alpha)),
        (FIRST, |g, x, _| g * negative_part(x).expm1()));
    rules.add(&CLAMP, INPUTS, |b| {
        let [x, min, max] = [0, 1, 2].map(|i| b.input(i));
        let chosen = |i| match i {
            0 => x.gt(min).logical_and(x.lt(max)),
            1 => x.le(min).logical_and(min.lt(max)),
            _ => x.maximum(min).ge(max),
        };
        [0, 1, 2].map(|i| b.if_wanted(i, || chosen(i).select(b.upstream(0), 0.0).into_sum_to(b.input(i).shape())))
    });
    rules.add(&POLYGAMMA, INPUTS, |b| {
        let (x, order) = (b.input(0), b.input(1));
        let dx = b.upstream(0) * run_binary(&POLYGAMMA, x, order + 1.0);
        [dx.into_sum_to(x.shape()).into(), Contribution::ZERO]
    });

    rules.add(&RELU_GRAD, [SECOND, NOTHING], |b| {
        let dg = b.if_wanted(0, || run_binary(&RELU_GRAD, b.upstream(0), b.input(1)).into_sum_to(b.input_spec(0).shape()));
        [dg.into(), Contribution::ZERO]
    });
    rules.composed_binary(&TANH_GRAD, (SECOND, |h, _, y| run_binary(&TANH_GRAD, h, y)), (INPUTS, |h, g, y| h * g * y * -2.0));
    rules.composed_binary(&SIGMOID_GRAD,
        (SECOND, |h, _, y| run_binary(&SIGMOID_GRAD, h, y)),
        (INPUTS, |h, g, y| h * g * (1.0 - y * 2.0)));
    rules.composed_binary(&GELU_GRAD,
        (SECOND, |h, _, x| run_binary(&GELU_GRAD, h, x)),
        (INPUTS, |h, g, x| h * g * gelu_curvature(x)));
    rules.composed_binary(&GELU_TANH_GRAD,
        (SECOND, |h, _, x| run_binary(&GELU_TANH_GRAD, h, x)),
        (INPUTS, |h, g, x| h * g * gelu_tanh_curvature(x)));
}

fn both_zero(x: &Tensor, y: &Tensor) -> Tensor {
    x.eq(0.0).logical_and(y.eq(0.0))
}

/// `g y xʸ⁻¹`. Near 0 that power may overflow though `xʸ` and the result do not, so there it divides last.
fn through_base(g: Tensor, x: &Tensor, y: &Tensor) -> Tensor {
    if x.dtype().is_complex() {
        return complex::through_base(g, x, y);
    }
    let divides = x.ne(0.0).logical_and(x.is_finite()).logical_and(y.lt(1.0));
    let power = x.pow(divides.logical_or(y.eq(0.0)).select(y, y - 1.0));
    // A power that vanishes outruns an infinite exponent.
    g * power * y.clamp(-y.dtype().largest(), y.dtype().largest()) / divides.select(x, 1.0)
}

/// `g xʸ log x`. A power that vanishes outruns its logarithm.
fn through_exponent(g: Tensor, x: &Tensor, y: &Tensor) -> Tensor {
    if x.dtype().is_complex() {
        return complex::through_exponent(g, x, y);
    }
    let vanishes = x.eq(0.0).logical_and(y.ge(0.0)).logical_or(x.eq(f64::INFINITY).logical_and(y.lt(0.0)));
    g * x.pow(y) * vanishes.select(1.0, x).log()
}

/// The direction of a point, in units of its larger coordinate, so that no square overflows or vanishes.
struct Ray {
    x: Tensor,
    /// 1 at the origin, so that it is safe to divide by.
    radius_squared: Tensor,
    unit: Tensor,
    is_origin: Tensor,
}

impl Ray {
    fn to(x: &Tensor, y: &Tensor) -> Self {
        let larger = x.stop_gradient().abs().maximum(y.stop_gradient().abs());
        let is_origin = larger.eq(0.0);
        let unit = is_origin.select(1.0, larger);
        let [x, y] = [x, y].map(|it| it.in_units_of(&unit));
        Self { radius_squared: is_origin.select(1.0, x.square() + y.square()), x, unit, is_origin }
    }

    fn cosine(self) -> Tensor {
        self.x / self.radius_squared.sqrt()
    }

    /// `g x / (x² + y²)`, with no slope at the origin. The choice also keeps XLA from multiplying the two divisors.
    fn over_radius_squared(self, g: Tensor) -> Tensor {
        g * self.is_origin.select(0.0, self.x / self.radius_squared) / self.unit
    }
}

/// `eˣ / (eˣ + eʸ)`. As in `logsumexp`, two +∞ share equally, and -∞ has no share.
pub(super) fn share_of_exp(x: &Tensor, y: &Tensor) -> Tensor {
    if x.is_known_finite() {
        return (x - y).sigmoid();
    }
    let is_tied = x.eq(y).logical_and(x.is_finite().logical_not());
    (is_tied.select(x.minimum(0.0), x) - is_tied.select(0.0, y)).sigmoid()
}

fn negative_part(x: &Tensor) -> Tensor {
    x.ge(0.0).select(0.0, x)
}

/// All of `g` where `x` is the greater, and half at a tie.
fn share_unless_less(g: Tensor, x: &Tensor, y: &Tensor) -> Tensor {
    x.lt(y).select(0.0, x.eq(y).select(&g * 0.5, &g))
}

fn gelu_curvature(x: &Tensor) -> Tensor {
    // It has long been 0 at these bounds, and beyond them the square could overflow.
    let square = x.clamp(-40.0, 40.0).square();
    (&square * -0.5).exp() * (2.0 - square) * (SQRT_2_OVER_PI / 2.0)
}

/// The second derivative of `x (1 + tanh u) / 2`, where `u = √(2/π) (x + 0.044715 x³)`.
fn gelu_tanh_curvature(x: &Tensor) -> Tensor {
    // It has long been 0 at these bounds, and beyond them its powers of `x` could overflow.
    let x = &x.clamp(-12.0, 12.0);
    let cubic = x.square() * (0.044715 * SQRT_2_OVER_PI);
    let (tanh, slope) = ((x * (&cubic + SQRT_2_OVER_PI)).tanh(), &cubic * 3.0 + SQRT_2_OVER_PI);
    (1.0 - tanh.square()) * (&slope + cubic * 3.0 - x * &tanh * slope.square())
}
