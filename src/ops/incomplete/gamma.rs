//! The incomplete gamma function, as a tail of the density of `s = log(t / a)`.

use super::quadrature::*;
use crate::tensor::Tensor;

/// The logarithm of that density.
fn log_density(a: &Tensor, s: &Tensor) -> Tensor {
    log_peak(a) - a * exp_excess(s)
}

/// `log(xᵃ e⁻ˣ / Γ(a))`, with no cancellation however large `a` is.
pub(crate) fn log_kernel(a: &Tensor, x: &Tensor) -> Tensor {
    log_density(a, &log_ratio(x, a))
}

fn is_valid(a: &Tensor, x: &Tensor) -> Tensor {
    a.ge(0.0).logical_and(x.ge(0.0)).logical_and(a.minimum(x).is_finite())
}

/// The derivative of `P(a, x)` by `x`.
pub(crate) fn gamma_density(a: &Tensor, x: &Tensor) -> Tensor {
    let (is_valid, [a, x]) = (is_valid(a, x), [a, x].map(|it| it.minimum(f64::MAX)));
    // The plain formula has the right limits at 0, but its factors overflow for a large `a`.
    let is_plain = a.lt(LARGE).logical_or(x.eq(0.0));
    let (near, far) = (is_plain.select(x.minimum(1e4), 1.0), is_plain.select(1.0, &x));
    let plain = near.pow(&a - 1.0) * (-near - a.lgamma()).exp();
    is_valid.select(is_plain.select(plain, log_kernel(&a.maximum(1.0), &far).exp() / far), f64::NAN)
}

/// The derivative by `a` of the logarithm of a quantile.
pub(crate) fn quantile_slope(a: &Tensor, log: &Tensor) -> Tensor {
    // Further left, the distribution function is just a power of `x`, which may underflow.
    let near = log.maximum(-200.0);
    let x = near.exp();
    (near - log) / a - Gamma::new(a, &x).slope() / log_kernel(a, &x).exp()
}

pub(crate) struct Gamma {
    a: Tensor,
    x: Tensor,
    /// Whether it is the lower tail that is integrated.
    is_lower: Tensor,
    /// Whether `x` is 0 or ∞, where that tail is empty.
    is_empty: Tensor,
    is_valid: Tensor,
    /// The parameter of `tail`.
    raised: Tensor,
    tail: Tail,
    /// What raising the parameter took from a lower tail.
    terms: Tensor,
}

impl Gamma {
    pub(crate) fn new(a: &Tensor, x: &Tensor) -> Self {
        let (is_valid, is_lower) = (is_valid(a, x), (x - a).lt(1.0));
        let is_empty = x.eq(0.0).logical_or(x.maximum(a).eq(f64::INFINITY));
        let (a, x) = (is_empty.select(1.0, a.maximum(1e-300)), is_empty.select(1.0, x));
        let raised = is_lower.select(&a + RAISE, &a);
        let scale = is_lower.select(-1.0, 1.0) / ((&raised - &x).abs() + x.sqrt());
        let tail = Tail::new(&log_ratio(&x, &raised), scale, &|s| log_density(&raised, s));
        let first = is_lower.select(log_kernel(&a, &x).exp() / &a, 0.0);
        let terms = terms(&first, is_lower.select(&x, 0.0) / (&a + steps(&a)));
        Self { a, x, is_lower, is_empty, is_valid, raised, tail, terms }
    }

    /// `P(a, x)`.
    pub(super) fn lower(self) -> Tensor {
        self.probability(&self.is_lower)
    }

    /// `1 - P(a, x)`.
    pub(super) fn upper(self) -> Tensor {
        self.probability(&self.is_lower.logical_not())
    }

    fn probability(&self, is_of_tail: &Tensor) -> Tensor {
        let mass = self.at_the_limits((total(self.tail.masses.clone()) + total(self.terms.clone())).minimum(1.0));
        is_of_tail.select(&mass, 1.0 - &mass)
    }

    /// The derivative of `P(a, x)` by `a`.
    pub(crate) fn slope(self) -> Tensor {
        let Self { a, x, tail, .. } = &self;
        let of_terms = scores(&(x.log() - (a + 1.0).digamma()), -(a + steps(a)).recip());
        let slope = total(&tail.masses * (&tail.points + log_peak_slope(&self.raised))) + total(&self.terms * of_terms);
        self.at_the_limits(self.is_lower.select(&slope, -&slope))
    }

    fn at_the_limits(&self, of_tail: Tensor) -> Tensor {
        self.is_valid.select(self.is_empty.select(0.0, of_tail), f64::NAN)
    }
}
