//! Steering a charged particle: gradient descent through a simulation whose force is itself a gradient.

use gradtape::scalar::Real;
use serde_json::Value;

use crate::descent::{Backward, Forward, Mode, argmin};
use crate::protocol::{Answer, Result, field, plain, timed, unknown};

const TIME_STEP: f64 = 0.1;

/// Of two charges, of which `control` moves one.
fn potential<T: Real>(position: &[T], control: T) -> T {
    let from_charge = |height: T| ((position[0] - 10.0).square() + (position[1] - height).square()).rsqrt();
    from_charge(T::of(10.0) - control) + from_charge(T::zero())
}

/// The square of how far from the origin the particle crosses the horizontal axis.
fn miss<Force: Mode, T: Real>(control: T) -> T {
    let (mut position, mut velocity) = ([0.0, 8.0].map(T::of), [0.75, 0.0].map(T::of));
    loop {
        let slope = Force::grad(&position, |position| potential(position, Force::constant(control)));
        let next = [0, 1].map(|i| position[i] + velocity[i] * TIME_STEP);
        if next[1].value() <= 0.0 || next[1].is_nan() {
            return (position[0] - position[1] / velocity[1] * velocity[0]).square();
        }
        (position, velocity) = (next, [0, 1].map(|i| velocity[i] - slope[i] * TIME_STEP));
    }
}

fn best_control<Search: Mode, Force: Mode>(start: f64) -> f64 {
    argmin(&[start], |w| miss::<Force, _>(w[0]), |w| Search::grad(w, |w| miss::<Force, _>(w[0])))[0]
}

pub fn evaluate(function: &str, input: &Value) -> Result<Answer> {
    let solve = match function {
        "ff" => best_control::<Forward, Forward>,
        "fr" => best_control::<Forward, Backward>,
        "rf" => best_control::<Backward, Forward>,
        "rr" => best_control::<Backward, Backward>,
        _ => return unknown(function),
    };
    let start = field!(input, "w");
    timed(input, || solve(start), plain)
}
