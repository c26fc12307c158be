//! Arithmetic on complex numbers in which no step overflows before the result does. It has no branches, so it vectorises.

use num_complex::Complex;

use super::Real;

/// Smith's method, which divides through by the larger part of the divisor.
#[inline(always)]
pub(crate) fn quotient<T: Real>(x: Complex<T>, y: Complex<T>) -> Complex<T> {
    // Otherwise both are turned by a quarter, which leaves their quotient as it is.
    let is_level = y.re.abs() >= y.im.abs();
    let [a, b, c, d] = if is_level { [x.re, x.im, y.re, y.im] } else { [x.im, -x.re, y.im, -y.re] };
    // A sum of two such parts would overflow.
    let is_huge = a.abs().max(b.abs()).max(c.abs()) > T::max_value() * T::of(0.5);
    let scale = if is_huge { T::of(0.5) } else { T::one() };
    let [a, b, c, d] = [a * scale, b * scale, c * scale, d * scale];
    let slope = if d == T::zero() { d } else { d / c };
    let divisor = c + d * slope;
    Complex::new((a + b * slope) / divisor, (b - a * slope) / divisor)
}

/// `z` times a power of two that keeps its square in range, the modulus of that, and the power's reciprocal.
#[inline(always)]
fn scaled<T: Real>(z: Complex<T>) -> (Complex<T>, T, T) {
    let (size, limit) = (z.re.abs() + z.im.abs(), T::of(T::pick(1e15, 1e150)));
    let up = T::of(f64::from_bits((1023 + T::pick(100, 600)) << 52));
    let [scale, back] = match (size > limit, size < limit.recip()) {
        (true, _) => [up.recip(), up],
        (_, true) => [up, up.recip()],
        _ => [T::one(); 2],
    };
    let z = Complex::new(z.re * scale, z.im * scale);
    (z, (z.re * z.re + z.im * z.im).sqrt(), back)
}

/// As C's `hypot`, it is infinite if either part is.
#[inline(always)]
pub(crate) fn modulus<T: Real>(z: Complex<T>) -> T {
    let (_, length, back) = scaled(z);
    if z.re.is_infinite() | z.im.is_infinite() { T::infinity() } else { length * back }
}

/// `z / |z|`, and 0 for 0. Beside an infinite part, a finite one counts for nothing.
#[inline(always)]
pub(crate) fn direction<T: Real>(z: Complex<T>) -> Complex<T> {
    let limit = |part: T| if part.is_infinite() { T::one().copysign(part) } else { part * T::zero() };
    let z = if z.re.is_infinite() | z.im.is_infinite() { Complex::new(limit(z.re), limit(z.im)) } else { z };
    let (z, length, _) = scaled(z);
    let length = if length == T::zero() { T::one() } else { length };
    Complex::new(z.re / length, z.im / length)
}
