use super::Rules;
use super::pointwise::{INPUTS, OUTPUT, SECOND};
use crate::ops::Keep;
use crate::ops::operand::run_binary;
use crate::ops::softmax::*;
use crate::tensor::Tensor;

#[rustfmt::skip]
pub(super) fn register(rules: &mut Rules) {
    rules.unary(&SOFTMAX, OUTPUT, |g, y| run_binary(&SOFTMAX_GRAD, g, y));
    rules.unary(&LOG_SOFTMAX, OUTPUT, |g, y| run_binary(&LOG_SOFTMAX_GRAD, g, y));
    rules.composed_binary(&SOFTMAX_GRAD,
        (SECOND, |h, _, y| run_binary(&SOFTMAX_GRAD, h, y)),
        (INPUTS, |h, g, y| &h * (g - dot(g, y)) - g * dot(&h, y)));
    rules.composed_binary(&LOG_SOFTMAX_GRAD,
        (SECOND, |h, _, y| &h - dot(&h, &y.exp())),
        (INPUTS, |h, g, y| -h * y.exp() * g.sum(Keep(-1))));
}

fn dot(x: &Tensor, y: &Tensor) -> Tensor {
    (x * y).sum(Keep(-1))
}
