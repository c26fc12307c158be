//! The statistics that every normalisation shares, from sums taken in one pass.

use crate::kernels::math::Real;

/// The point that deviations are measured from while they are summed. Any member of the set is near enough to the
/// mean that the variance survives in f64, however far from zero the set lies.
#[inline(always)]
pub(super) fn origin<T: Real>(member: T) -> f64 {
    if member.is_finite() { member.as_f64() } else { 0.0 }
}

/// A power of two by which to divide a set whose moments are [out of range](Moments::is_in_range), given its largest
/// magnitude. That changes nothing in the result, if `eps` is divided by its square.
pub(super) fn unit(largest: f64, eps: f64) -> f64 {
    let size = largest.max(eps.sqrt());
    if size > 0.0 && size.is_finite() { libm::ldexp(0.5, libm::frexp(size).1) } else { 1.0 }
}

/// The terms d, d², h and h d, where d is x's deviation from `origin`. A forward pass takes the first two.
#[inline(always)]
pub(super) fn terms<T: Real, const K: usize>(x: T, origin: f64, h: T) -> [f64; K] {
    let (d, h) = (x.as_f64() - origin, h.as_f64());
    let all = [d, d * d, h, h * d];
    std::array::from_fn(|k| all[k])
}

#[derive(Clone, Copy)]
pub(super) struct Moments {
    origin: f64,
    /// The mean, less the origin.
    offset: f64,
    /// 1 / count.
    share: f64,
    pub variance: f64,
    /// 1 / √(variance + eps).
    pub scale: f64,
}

impl Moments {
    /// From the sums of d and d². With an origin and a first sum of zero, these are the moments about zero.
    #[inline(always)]
    pub(super) fn new(origin: f64, [sum, squares]: [f64; 2], count: usize, eps: f64) -> Self {
        let share = 1.0 / count as f64;
        let offset = sum * share;
        let variance = squares * share - offset * offset;
        let variance = if variance < 0.0 { 0.0 } else { variance };
        Self { origin, offset, share, variance, scale: (variance + eps).sqrt().recip() }
    }

    /// Whether `T` holds the square of the scale, which the gradient needs, with room to spare.
    #[inline(always)]
    pub(super) fn is_in_range<T: Real>(&self) -> bool {
        T::pick(1e-12..1e12, 1e-120..1e120).contains(&self.scale)
    }

    pub(super) fn mean(&self) -> f64 {
        self.origin + self.offset
    }

    /// Σ h x̂, from the sums of h and h d.
    #[inline(always)]
    pub(super) fn correlation(&self, [sum, products]: [f64; 2]) -> f64 {
        (products - self.offset * sum) * self.scale
    }

    /// The map from x to `weight` x̂ + `bias`.
    #[inline(always)]
    pub(super) fn affine<T: Real>(&self, weight: f64, bias: f64) -> AffineMap<T> {
        let (centre, slope) = (T::of(self.mean()), weight * self.scale);
        let rounding = centre.as_f64() - self.origin - self.offset;
        AffineMap { centre, slope: T::of(slope), intercept: T::of(bias + rounding * slope) }
    }

    /// The input's gradient is `scale` h plus this function of x, where h is the gradient of x̂.
    #[inline(always)]
    pub(super) fn correction<T: Real>(&self, h_sums: [f64; 2]) -> AffineMap<T> {
        let factor = -self.scale * self.share;
        self.affine(factor * self.correlation(h_sums), factor * h_sums[0])
    }
}

/// Subtracting the centre first is exact where it matters, when the mean dwarfs the spread.
#[derive(Clone, Copy)]
pub(super) struct AffineMap<T> {
    pub centre: T,
    pub slope: T,
    pub intercept: T,
}

impl<T: Real> AffineMap<T> {
    #[inline(always)]
    pub(super) fn at(self, x: T) -> T {
        (x - self.centre) * self.slope + self.intercept
    }
}
