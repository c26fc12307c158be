use std::f64::consts::{FRAC_2_SQRT_PI, LOG10_E};

use super::pointwise::{INPUTS, NOTHING, OUTPUT, SECOND};
use super::{Backward, Contribution, Rules};
use crate::kernels::math::special::{BESSEL_SERIES, FAR_TAIL, LN_ROOT_TAU};
use crate::ops::division::{FLOOR_DIVIDE, REMAINDER};
use crate::ops::incomplete::beta::{Beta, beta_density};
use crate::ops::incomplete::gamma::{Gamma, gamma_density, quantile_slope};
use crate::ops::incomplete::{BETAINC, GAMMAINC, GAMMAINCC, LOG_GAMMA_DRAW, in_pieces};
use crate::ops::special::*;
use crate::tensor::{DType, Tensor};

pub(super) fn register(rules: &mut Rules) {
    rules.composed_unary(&LOG10, INPUTS, |g, x| g * LOG10_E / x);
    rules.composed_unary(&LOG_NDTR, INPUTS, |g, x| g * normal_hazard(x));
    rules.composed_unary(&LOG_NDTR_SLOPE, INPUTS, |g, x| g * log_ndtr_curvature(x));
    rules.composed_unary(&NDTRI, OUTPUT, |g, y| g * (y.square() * 0.5 + LN_ROOT_TAU).exp());
    rules.composed_unary(&ERFINV, OUTPUT, |g, y| g * y.square().exp() / FRAC_2_SQRT_PI);
    rules.composed_unary(&I0E, INPUTS, |g, x| g * (x.i1e() - x.sign() * x.i0e()));
    rules.composed_unary(&I1E, INPUTS, |g, x| g * i1e_slope(x));

    rules.add(&FLOOR_DIVIDE, NOTHING, |_| [Contribution::ZERO, Contribution::ZERO]);
    rules.composed_binary(&REMAINDER, (NOTHING, |g, _, _| g), (INPUTS, |g, x, y| -g * x.floor_divide(y)));

    rules.add(&GAMMAINC, INPUTS, |b| {
        by_slopes(b, [|x| Gamma::new(&x[0], &x[1]).slope(), |x| gamma_density(&x[0], &x[1])])
    });
    rules.add(&GAMMAINCC, INPUTS, |b| {
        by_slopes(b, [|x| -Gamma::new(&x[0], &x[1]).slope(), |x| -gamma_density(&x[0], &x[1])])
    });
    rules.add(&LOG_GAMMA_DRAW, [NOTHING, SECOND | OUTPUT], |b| {
        let slope = || in_pieces(&[b.input(1), b.output(0)], |x| quantile_slope(&x[0], &x[1]));
        [Contribution::ZERO, b.if_wanted(1, || b.upstream(0) * slope().into_dtype(b.input(1).dtype())).into()]
    });
    rules.add(&BETAINC, INPUTS, |b| {
        let slopes: [Slope; 3] = [
            |x| Beta::new(&x[0], &x[1], &x[2]).slope(0),
            |x| Beta::new(&x[0], &x[1], &x[2]).slope(1),
            |x| beta_density(&x[0], &x[1], &x[2]),
        ];
        by_slopes(b, slopes)
    });
}

/// The partial derivative by one input, from all of them.
type Slope = fn(&[Tensor]) -> Tensor;

fn by_slopes<const N: usize>(b: &Backward, slopes: [Slope; N]) -> [Option<Tensor>; N] {
    let inputs: [_; N] = std::array::from_fn(|index| b.input(index));
    let gradient = |index: usize| {
        let product = b.upstream(0).cast(DType::F64) * in_pieces(&inputs, slopes[index]);
        product.into_sum_to(inputs[index].shape()).into_dtype(inputs[index].dtype())
    };
    std::array::from_fn(|index| b.if_wanted(index, || gradient(index)))
}

fn log_ndtr_curvature(x: &Tensor) -> Tensor {
    // It has long been -1 and 0 at these bounds.
    let x = x.clamp(-1e10, 1e10);
    // In f32 the sum cancels sooner, and the fraction has enough digits sooner.
    let far = if x.dtype() == DType::F64 { FAR_TAIL } else { -3.0 };
    let (is_far, hazard) = (x.lt(far), normal_hazard(&x));
    -is_far.select(far_hazard_excess(&is_far.select(&x, far)), &hazard + &x) * hazard
}

/// Near 0, `i1e(x) / x` comes from its series, since the derivatives of that quotient would cancel.
fn i1e_slope(x: &Tensor) -> Tensor {
    let (is_near, i1e) = (x.abs().lt(0.5), x.i1e());
    let near = is_near.select(x, 0.0);
    let series = polynomial(&BESSEL_SERIES[1][..8], &(near.square() * 0.25)) * (-near.abs()).exp() * 0.5;
    x.i0e() - x.sign() * &i1e - is_near.select(series, i1e / is_near.select(1.0, x))
}
