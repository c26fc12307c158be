//! Arithmetic and elementary functions of complex numbers, in terms of their parts.
//!
//! Each function has its principal value. On a cut, the sign of a zero part says from which side it is approached.

use crate::tensor::Tensor;

pub(crate) fn mul(z: &Tensor, w: &Tensor) -> Tensor {
    let ([a, b], [c, d]) = (z.parts(), w.parts());
    Tensor::complex(&a * &c - &b * &d, a * d + b * c)
}

/// A factor, 1 or ½, after which two numbers of this size can be added.
fn room_for_a_sum(size: &Tensor) -> Tensor {
    size.gt(size.dtype().largest() / 2.0).select(Tensor::scalar(0.5, size.dtype()), 1.0)
}

/// As the kernel does it.
pub(crate) fn div(z: &Tensor, w: &Tensor) -> Tensor {
    let is_level = w.real().abs().ge(w.imag().abs());
    let turned = |[x, y]: [Tensor; 2]| [is_level.select(&x, &y), is_level.select(&y, -&x)];
    let ([a, b], [c, d]) = (turned(z.parts()), turned(w.parts()));
    let scale = room_for_a_sum(&a.abs().maximum(b.abs()).maximum(c.abs()));
    let [a, b, c, d] = [a, b, c, d].map(|part| part * &scale);
    let slope = d.eq(0.0).select(&d, &d / &c);
    let divisor = c + d * &slope;
    Tensor::complex((&a + &b * &slope) / &divisor, (b - a * slope) / divisor)
}

pub(crate) fn sign(z: &Tensor) -> Tensor {
    let [x, y] = z.parts();
    let larger = x.abs().maximum(y.abs());
    let (is_zero, unit) = (larger.eq(0.0), larger.eq(0.0).select(1.0, larger));
    let [x, y] = [x, y].map(|part| part.abs().eq(f64::INFINITY).select(part.sign(), &part / &unit));
    let length = is_zero.select(1.0, (x.square() + y.square()).sqrt());
    Tensor::complex(x / &length, y / length)
}

/// `size · factor`, where a factor of exactly 0 outweighs a size that has overflowed.
fn times(size: &Tensor, factor: Tensor) -> Tensor {
    factor.eq(0.0).select(&factor * size.sign(), size * &factor)
}

pub(crate) fn exp(z: &Tensor) -> Tensor {
    let (size, y) = (z.real().exp(), z.imag());
    Tensor::complex(&size * y.cos(), times(&size, y.sin()))
}

pub(crate) fn expm1(z: &Tensor) -> Tensor {
    let [x, y] = z.parts();
    Tensor::complex(x.expm1() * y.cos() - (&y * 0.5).sin().square() * 2.0, times(&x.exp(), y.sin()))
}

/// `log(x + iy)`, given also `x - 1` without rounding, which decides the real part near the unit circle.
fn log_of(x: &Tensor, excess: &Tensor, y: &Tensor) -> Tensor {
    let squared_excess = excess * (x + 1.0) + y.square();
    let scale = room_for_a_sum(&x.abs().maximum(y.abs()));
    let far = (x * &scale).hypot(y * &scale).log() - scale.log();
    Tensor::complex(squared_excess.abs().lt(0.5).select(squared_excess.log1p() * 0.5, far), y.atan2(x))
}

pub(crate) fn log(z: &Tensor) -> Tensor {
    let [x, y] = z.parts();
    log_of(&x, &(&x - 1.0), &y)
}

pub(crate) fn log1p(z: &Tensor) -> Tensor {
    let [x, y] = z.parts();
    log_of(&(&x + 1.0), &x, &y)
}

/// Times a real number, which keeps an infinite part from spoiling the other.
pub(crate) fn scaled(z: &Tensor, factor: f64) -> Tensor {
    Tensor::complex(z.real() * factor, z.imag() * factor)
}

pub(crate) fn pow(z: &Tensor, w: &Tensor) -> Tensor {
    let of_zero = Tensor::complex(z.real().abs().pow(w.real()), 0.0);
    let is_plain = z.eq(0.0).logical_and(w.imag().eq(0.0).logical_or(w.real().gt(0.0)));
    w.eq(0.0).select(1.0, is_plain.select(of_zero, (w * z.log()).exp()))
}

pub(crate) fn sqrt(z: &Tensor) -> Tensor {
    let [x, y] = z.parts();
    // An even power of two, which keeps the sum below from overflowing or from losing the digits of a subnormal.
    let root = x.abs().maximum(y.abs()).gt(1.0).select(Tensor::scalar(0.5, x.dtype()), 2f64.powi(28));
    let [across, up] = [&x, &y].map(|part| part.abs() * root.square());
    let larger = ((across.hypot(up) + across) * 0.5).sqrt() / root;
    let smaller = y.eq(0.0).select(0.0, y.abs() / (&larger * 2.0));
    let (is_left, is_below) = (x.lt(0.0), y.lt(0.0).logical_or(y.recip().lt(0.0)));
    let imag = is_left.select(&larger, &smaller);
    Tensor::complex(is_left.select(smaller, larger), is_below.select(-&imag, &imag))
}

/// `-i f(iz)` for an odd `f`, which turns each hyperbolic function into its circular twin.
pub(crate) fn circular(z: &Tensor, hyperbolic: fn(&Tensor) -> Tensor) -> Tensor {
    let swapped = |z: &Tensor| Tensor::complex(z.imag(), z.real());
    swapped(&hyperbolic(&swapped(z)))
}

pub(crate) fn sinh(z: &Tensor) -> Tensor {
    let [x, y] = z.parts();
    Tensor::complex(x.sinh() * y.cos(), times(&x.cosh(), y.sin()))
}

pub(crate) fn cosh(z: &Tensor) -> Tensor {
    let [x, y] = z.parts();
    Tensor::complex(x.cosh() * y.cos(), times(&x.sinh(), y.sin()))
}

pub(crate) fn cos(z: &Tensor) -> Tensor {
    cosh(&Tensor::complex(-z.imag(), z.real()))
}

/// `(sinh x cosh x + i sin y cos y) / (sinh² x + cos² y)`, divided through by `cosh² x`.
pub(crate) fn tanh(z: &Tensor) -> Tensor {
    let [x, y] = z.parts();
    let (tanh, sech) = (x.tanh(), x.cosh().recip());
    let (sin, cos) = (y.sin() * &sech, y.cos() * sech);
    let divisor = tanh.square() + cos.square();
    Tensor::complex(tanh / &divisor, sin * cos / divisor)
}

/// The parts of `sqrt(1 + z)`. The inverse functions come from such roots with no cancellation, by Kahan's formulas.
fn root_above(z: &Tensor) -> [Tensor; 2] {
    sqrt(&Tensor::complex(z.real() + 1.0, z.imag())).parts()
}

pub(crate) fn asin(z: &Tensor) -> Tensor {
    let ([a, b], [c, d]) = (root_above(&-z), root_above(z));
    Tensor::complex(z.real().atan2(&a * &c - &b * &d), (a * d - b * c).asinh())
}

pub(crate) fn acos(z: &Tensor) -> Tensor {
    let ([a, b], [c, d]) = (root_above(&-z), root_above(z));
    Tensor::complex(a.atan2(&c) * 2.0, (c * b - d * a).asinh())
}

pub(crate) fn acosh(z: &Tensor) -> Tensor {
    let ([a, b], [c, d]) = (sqrt(&(z - 1.0)).parts(), root_above(z));
    Tensor::complex((a * &c + &b * d).asinh(), b.atan2(c) * 2.0)
}

pub(crate) fn atanh(z: &Tensor) -> Tensor {
    scaled(&(log1p(z) - log1p(&-z)), 0.5)
}
