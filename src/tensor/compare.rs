//! Equality of whole tensors, exact and approximate. Tensors of different shapes or dtypes are never equal.
//! Complex numbers are compared part by part.

use approx::{AbsDiffEq, RelativeEq, UlpsEq};
use num_complex::Complex;

use super::{Convert, DType, Element, Spec, Tensor, with_element};
use crate::error::{OrPanic, Result};

impl Tensor {
    /// The elements in row-major order, converted to f64. A complex one is its two parts.
    #[track_caller]
    pub(crate) fn to_f64s(&self) -> Vec<f64> {
        let fetched = self.fetched().or_panic();
        match fetched.in_dtype(self.dtype().widest()).or_panic() {
            wide if self.dtype().is_real() => wide.to_vec(),
            wide => wide.to_vec::<Complex<f64>>().iter().flat_map(|z| [z.re, z.im]).collect(),
        }
    }

    /// Undoes [`to_f64s`](Self::to_f64s).
    pub(crate) fn from_f64s(values: &[f64], spec: &Spec) -> Result<Self> {
        let mut wide = Self::allocate(&spec.with_dtype(spec.dtype().widest()))?;
        wide.reals_mut().copy_from_slice(values);
        Ok(wide.in_dtype(spec.dtype())?.into_owned())
    }

    fn all_pairs<T: Element>(&self, other: &Self, agree: impl Fn(T, T) -> bool) -> bool {
        self.spec() == other.spec() && self.to_vec().into_iter().zip(other.to_vec()).all(|(a, b)| agree(a, b))
    }

    fn all_close(&self, other: &Self, close: &dyn Fn(f64, f64) -> bool) -> bool {
        if self.dtype().is_complex() {
            let agree = |(a, b)| a == b || close(a, b);
            return self.spec() == other.spec() && self.to_f64s().into_iter().zip(other.to_f64s()).all(agree);
        }
        with_element!(self.dtype(), T => self.all_pairs(other, |a: T, b| a == b || close(a.convert(), b.convert())))
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.all_close(other, &|_, _| false)
    }
}

/// Tolerances are f64 for every dtype. The defaults are those of f64, so give one when comparing narrower floats.
impl AbsDiffEq for Tensor {
    type Epsilon = f64;

    fn default_epsilon() -> f64 {
        f64::EPSILON
    }

    fn abs_diff_eq(&self, other: &Self, epsilon: f64) -> bool {
        self.all_close(other, &|a, b| a.abs_diff_eq(&b, epsilon))
    }
}

impl RelativeEq for Tensor {
    fn default_max_relative() -> f64 {
        f64::EPSILON
    }

    fn relative_eq(&self, other: &Self, epsilon: f64, max_relative: f64) -> bool {
        self.all_close(other, &|a, b| a.relative_eq(&b, epsilon, max_relative))
    }
}

/// Units in the last place are those of the tensors' own dtype.
impl UlpsEq for Tensor {
    fn default_max_ulps() -> u32 {
        f64::default_max_ulps()
    }

    fn ulps_eq(&self, other: &Self, epsilon: f64, max_ulps: u32) -> bool {
        let ordinal = |x: f64| match self.dtype().part() {
            DType::F64 => x.abs().to_bits(),
            DType::F32 => (x.abs() as f32).to_bits().into(),
            DType::F16 => half::f16::from_f64(x.abs()).to_bits().into(),
            DType::BF16 => half::bf16::from_f64(x.abs()).to_bits().into(),
            _ => x.abs() as u64,
        };
        self.all_close(other, &|a, b| {
            a.abs_diff_eq(&b, epsilon) || a.signum() == b.signum() && ordinal(a).abs_diff(ordinal(b)) <= max_ulps.into()
        })
    }
}
