use std::ops::Range;

use gradtape::prelude::*;

use super::{Row, case, row};

const ANY: Range<f64> = -3.0..3.0;
const POSITIVE: Range<f64> = 0.2..3.0;
const UNIT: Range<f64> = -0.9..0.9;

pub fn unary(name: &'static str, domain: Range<f64>, function: fn(&Tensor) -> Tensor) -> Row {
    row(name, move |d| {
        let shape = d.shape(0..=2);
        case([d.within(shape, domain.clone())], move |[x]| function(x))
    })
}

pub fn binary(name: &'static str, domains: [Range<f64>; 2], function: fn(&Tensor, &Tensor) -> Tensor) -> Row {
    row(name, move |d| {
        let ([first, second], [left, right]) = (d.shape_pair(), domains.clone());
        case([d.within(first, left), d.within(second, right)], move |[x, y]| function(x, y))
    })
}

macro_rules! unary {
    ($($domain:expr => $($method:ident)+;)+) => { [$($(unary(stringify!($method), $domain, |x| x.$method())),+),+] };
}

macro_rules! binary {
    ($($domains:expr => $($method:ident)+;)+) => {
        [$($(binary(stringify!($method), $domains, |x, y| x.$method(y))),+),+]
    };
}

pub fn rows() -> Vec<Row> {
    let unary_rows = unary! {
        ANY => neg abs sign square exp expm1 sin cos atan sinh cosh tanh asinh erf erfc floor ceil round;
        ANY => relu sigmoid log_sigmoid softplus silu gelu gelu_tanh is_nan is_finite;
        POSITIVE => recip sqrt rsqrt log log1p log2 lgamma digamma;
        UNIT => tan asin acos atanh;
        1.2..4.0 => acosh;
    };
    let binary_rows = binary! {
        [ANY, ANY] => add sub mul maximum minimum atan2 hypot logaddexp leaky_relu elu eq ne lt le gt ge;
        [ANY, POSITIVE] => div xlogy;
        [POSITIVE, ANY] => pow;
    };
    let others = [
        unary("pow of a negative base", -3.0..-0.2, |x| x.pow(3.0)),
        // A tie that moves as one is smooth, so differences can check that its shares add up to the whole.
        unary("tied maximum and minimum", ANY, |x| x.maximum(x) * x.minimum(x)),
        unary("tied max, min and norm", POSITIVE, |x| {
            let thrice = Tensor::stack(&[x, x, x], 0);
            thrice.max(0) * thrice.min(0) + thrice.norm(f64::INFINITY, 0)
        }),
        unary("scalar operands", POSITIVE, |x| (2.0 - x) * 3.0 / (1.0 / x + 0.5)),
        unary("check_numerics", ANY, |x| x.check_numerics("x").unwrap()),
        unary("check_shape", ANY, |x| x.check_shape(vec![-1; x.rank()], "x").unwrap()),
        unary("check_range", ANY, |x| x.check_range(-1e3, 1e3, "x").unwrap()),
        unary("check_close", ANY, |x| x.check_close(x + 0.25, 0.0, 0.5, "x").unwrap()),
        unary("clip_gradient", ANY, |x| x.clip_gradient(0.5)).altering_gradients(),
        unary("scale_gradient", ANY, |x| x.scale_gradient(-0.5).sin()).altering_gradients(),
        unary("stop_gradient", ANY, |x| x * x.stop_gradient()).altering_gradients(),
        unary("cast", ANY, |x| x.cast(DType::F64).cast(x.dtype()) * x.cast(DType::I32).cast(x.dtype())),
        row("logic", |d| {
            let [first, second] = d.shape_pair();
            case([d.bools(first), d.bools(second)], |[a, b]| [a.logical_and(b), a.logical_or(b), a.logical_not()])
        }),
        row("select", |d| {
            let [first, second] = d.shape_pair();
            case([d.bools(&second), d.floats(first), d.floats(second)], |[c, x, y]| [c.select(x, y), c.select(y, x)])
        }),
        row("clamp", |d| {
            let [first, second] = d.shape_pair();
            let [min, max] = [d.within(&second, -1.5..0.5), d.within(&second, -0.5..1.5)];
            case([d.floats(first), min, max], |[x, min, max]| x.clamp(min, max))
        }),
    ];
    unary_rows.into_iter().chain(binary_rows).chain(others).collect()
}
