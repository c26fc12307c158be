//! The incomplete beta function, as a tail of the density of `s = logit(t) - log(a / b)`.

use super::quadrature::*;
use crate::tensor::Tensor;

const TINY: f64 = 1e-300;

/// That density, for one pair of parameters.
struct Density {
    sum: Tensor,
    /// The share of each parameter in their sum.
    shares: [Tensor; 2],
    log_peak: Tensor,
}

impl Density {
    fn new(a: &Tensor, b: &Tensor) -> Self {
        let sum = a + b;
        let shares = [a, b].map(|it| (it / &sum).maximum(TINY));
        Self { log_peak: log_peak(a) + log_peak(b) - log_peak(&sum), shares, sum }
    }

    /// The `s` at which `t` is `x`, and `1 - t` is `y`.
    fn place(&self, x: &Tensor, y: &Tensor) -> Tensor {
        log_ratio(x, &self.shares[0]) - log_ratio(y, &self.shares[1])
    }

    /// How far the logarithm has fallen from its peak, over the sum of the parameters.
    fn fall(&self, s: &Tensor) -> Tensor {
        let [p, q] = &self.shares;
        (q * exp_excess(&(-p * s)) + p * exp_excess(&(q * s))).log1p()
    }

    fn log_at(&self, s: &Tensor) -> Tensor {
        &self.log_peak - &self.sum * self.fall(s)
    }
}

fn is_valid(a: &Tensor, b: &Tensor, x: &Tensor) -> Tensor {
    a.minimum(b).minimum(x).ge(0.0).logical_and(x.le(1.0))
}

fn in_range(parameter: &Tensor) -> Tensor {
    parameter.clamp(TINY, TINY.recip())
}

/// The derivative of `Iₓ(a, b)` by `x`.
pub(crate) fn beta_density(a: &Tensor, b: &Tensor, x: &Tensor) -> Tensor {
    let (is_valid, a, b) = (is_valid(a, b, x), in_range(a), in_range(b));
    let density = Density::new(&a, &b);
    // The plain formula has the right limits at 0 and 1, but its factors overflow for large parameters.
    let is_plain = density.sum.lt(2.0 * LARGE).logical_or(x.eq(0.0)).logical_or(x.eq(1.0));
    let (near, far) = (is_plain.select(x, 0.5), is_plain.select(0.5, x));
    let log_scale =
        &density.log_peak + &a * (&b / &a).minimum(f64::MAX).log1p() + &b * (&a / &b).minimum(f64::MAX).log1p();
    let plain = near.pow(&a - 1.0) * (1.0 - &near).pow(&b - 1.0) * log_scale.minimum(700.0).exp();
    let stable = (density.log_at(&density.place(&far, &(1.0 - &far))) - far.log()).exp() / (1.0 - &far);
    is_valid.select(is_plain.select(plain, stable), f64::NAN)
}

/// It always integrates a lower tail: where that is the larger one, of the mirrored distribution.
pub(crate) struct Beta {
    a: Tensor,
    b: Tensor,
    x: Tensor,
    /// `1 - x`.
    y: Tensor,
    is_mirrored: Tensor,
    /// Whether `x` is 0 or 1, where the tail is empty.
    is_empty: Tensor,
    is_valid: Tensor,
    /// The density of `tail`, whose first parameter is raised.
    raised: Density,
    tail: Tail,
    /// What raising it took from the tail.
    terms: Tensor,
}

impl Beta {
    pub(crate) fn new(a: &Tensor, b: &Tensor, x: &Tensor) -> Self {
        let (is_valid, is_empty, a, b) = (is_valid(a, b, x), x.eq(0.0).logical_or(x.eq(1.0)), in_range(a), in_range(b));
        let is_mirrored = (x * (&b + 1.0)).gt((1.0 - x) * (&a + 1.0));
        let mirrored =
            |first: Tensor, second: Tensor| (is_mirrored.select(&second, &first), is_mirrored.select(&first, &second));
        let ((a, b), (x, y)) = (mirrored(a, b), mirrored(is_empty.select(0.5, x), is_empty.select(0.5, 1.0 - x)));
        let (density, raised, steps) = (Density::new(&a, &b), Density::new(&(&a + RAISE), &b), steps(&a));
        let scale = -(((&a + RAISE) * &y - &b * &x).abs() + (&raised.sum * &x * &y).sqrt()).recip();
        let tail = Tail::new(&raised.place(&x, &y), scale, &|s| raised.log_at(s));
        let first = (density.log_at(&density.place(&x, &y)) - a.log()).exp();
        let terms = terms(&first, &x * (&density.sum + (&steps - 1.0)) / (&a + steps));
        Self { a, b, x, y, is_mirrored, is_empty, is_valid, raised, tail, terms }
    }

    /// `Iₓ(a, b)`.
    pub(super) fn lower(self) -> Tensor {
        let mass = self.at_the_limits((total(self.tail.masses.clone()) + total(self.terms.clone())).minimum(1.0));
        self.is_mirrored.select(1.0 - &mass, &mass)
    }

    /// The derivative of `Iₓ(a, b)` by `a` for parameter 0, and by `b` for 1.
    pub(crate) fn slope(self, parameter: usize) -> Tensor {
        let Self { a, b, x, y, raised, tail, .. } = &self;
        let (sum, steps, [p, q]) = (a + b, steps(a), &raised.shares);
        let is_by_a = if parameter == 0 { self.is_mirrored.logical_not() } else { self.is_mirrored.clone() };
        let of_peak = log_peak_slope(&is_by_a.select(a + RAISE, b)) - log_peak_slope(&raised.sum);
        let of_points = is_by_a.select(q, -p) * &tail.points - raised.fall(&tail.points) + of_peak;
        let of_first = is_by_a.select(x, y).log() + sum.digamma() - is_by_a.select(a + 1.0, b).digamma();
        let of_ratios = (sum + (&steps - 1.0)).recip() - is_by_a.select((a + steps).recip(), 0.0);
        let slope = total(&tail.masses * of_points) + total(&self.terms * scores(&of_first, of_ratios));
        self.at_the_limits(self.is_mirrored.select(-&slope, &slope))
    }

    fn at_the_limits(&self, of_tail: Tensor) -> Tensor {
        self.is_valid.select(self.is_empty.select(0.0, of_tail), f64::NAN)
    }
}
