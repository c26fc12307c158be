//! What composed functions and gradients need to give their limits at infinity.

use crate::kernels::fold::all_finite;
use crate::tensor::{DType, Tensor};

impl Tensor {
    /// Whether a glance shows every value to be finite. It only chooses the shorter of two formulas that then agree,
    /// so a symbol or a device's tensor is never read, and takes the longer one.
    pub(crate) fn is_known_finite(&self) -> bool {
        match self.dtype() {
            _ if self.is_opaque() || !self.is_dense() => false,
            DType::F32 => all_finite::<f32>(self.values()),
            DType::F64 => all_finite::<f64>(self.values()),
            _ => false,
        }
    }

    /// `self * weight`, where a weight of zero hides an infinity or a NaN, and then has no gradient.
    #[track_caller]
    pub(super) fn weighted_by(&self, weight: &Tensor) -> Tensor {
        let keeps = (!self.is_known_finite()).then(|| self.is_finite().logical_or(weight.ne(0.0)));
        self.zeroed_unless(keeps.as_ref()) * weight
    }

    /// With no mask it is a view, which stands in for the `select` so that gradients add up in the same order.
    #[track_caller]
    pub(super) fn zeroed_unless(&self, keeps: Option<&Tensor>) -> Tensor {
        match keeps {
            Some(keeps) => keeps.select(self, 0.0),
            None => self.reshape(self.shape()),
        }
    }

    /// `self - max`, the exponent of a softmax's term. +∞ is level with itself, and so takes all the weight.
    pub(super) fn below(&self, max: &Tensor) -> Tensor {
        self.eq(f64::INFINITY).select(0.0, self - max)
    }

    /// `self / unit`, for a constant unit that is no smaller. Beside an infinite one, the infinities are ±1.
    #[track_caller]
    pub(crate) fn in_units_of(&self, unit: &Tensor) -> Tensor {
        self.abs().eq(f64::INFINITY).select(self.sign(), self) / self.is_finite().select(unit, 1.0)
    }
}
