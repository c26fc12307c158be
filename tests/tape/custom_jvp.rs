//! Tangent rules that users write.

use gradtape::Result;
use gradtape::implicit::{Solver, linear_solve};
use gradtape::prelude::*;

use crate::{assert_near, assert_says};

/// Its own ops have no derivative, so only the rule can give one.
fn polar(radius: &Tensor, angle: &Tensor) -> (Tensor, Tensor) {
    custom_jvp(
        [radius, angle],
        |[radius, angle]| no_grad(|| (radius * angle.cos(), radius * angle.sin())),
        |f| {
            let (growth, turn) = (f.tangent(0) / f.input(0), f.tangent(1));
            (&growth * f.output(0) - &turn * f.output(1), growth * f.output(1) + turn * f.output(0))
        },
    )
}

#[test]
fn a_rule_gives_both_modes_and_higher_orders() -> Result<()> {
    let (radius, angle) = (Tensor::new(2.0), Tensor::new([0.3, -1.0]));
    gradcheck([&radius, &angle], |[radius, angle]| polar(radius, angle))?;
    let slope = |angle: &Tensor| grad(angle, |angle| polar(&radius, angle).1);
    let want = angle.cos() * 2.0;
    assert_near(&function(|[angle]| slope(angle)).call([&angle])?, &want, 1e-15);
    assert_near(&vmap(angle.clone(), |angle| slope(&angle))?, &want, 1e-15);
    assert_near(&grad(&angle, |angle| grad(angle, slope))?, &-want, 1e-15);
    Ok(())
}

#[test]
fn a_rule_may_solve_for_its_tangent() -> Result<()> {
    let rule = |f: &gradtape::Forward| linear_solve(|v| v * f.output(0) * 2.0, &f.tangent(0), &Solver::gmres());
    gradcheck([&Tensor::new([2.0, 5.0])], |[a]| custom_jvp([a], |[a]| a.sqrt(), rule))
}

#[test]
fn a_wrong_rule_is_an_error() {
    let (x, one) = (Tensor::new(2.0), Tensor::new(1.0));
    let squared = |x: &Tensor| custom_jvp([x], |[x]| x.exp(), |f| f.tangent(0).square());
    assert_says(grad(&x, squared).unwrap_err(), &["`custom_jvp`", "not linear"]);
    let long = |x: &Tensor| custom_jvp([x], |[x]| x.exp(), |f| f.tangent(0).unsqueeze(0));
    assert_says(jvp(&x, &one, long).unwrap_err(), &["its tangent is f64[1]"]);
    let capturing = |x: &Tensor| custom_jvp([&one], |[one]| one * x, |f| f.tangent(0));
    for error in [grad(&x, capturing).unwrap_err(), jvp(&x, &one, capturing).unwrap_err()] {
        assert_says(error, &["`custom_jvp`", "captures"]);
    }
    let reading = |x: &Tensor| custom_jvp([x], |[x]| x.exp(), |f| f.tangent(0) * f.output(0).item::<f64>());
    assert_eq!(grad(&x, reading).unwrap(), x.exp());
    assert_says(grad(&x, |x| grad(x, reading)).unwrap_err(), &["Rust number"]);
}
