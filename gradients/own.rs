//! Records that carry a gradient function of their own.
//!
//! These ops hold Rust values, so they cannot be run by name, and are not in the catalog.

use std::any::Any;
use std::sync::Arc;

use super::{Backward, Contribution};
use crate::eager::facts::{AxisMap, Identity};
use crate::eager::{AttrType, Attrs, Forward, Op, attrs};
use crate::error::{Error, Result, error};
use crate::tensor::{Tensor, TensorId};

/// Returns as many of its first inputs as `outputs` says.
pub(crate) static CUSTOM_GRADIENT: Op = Op::new(
    "CustomGradient",
    1..=usize::MAX,
    |inputs, attrs| Ok(inputs.iter().take(attrs.int("outputs") as usize).map(|&spec| spec.clone()).collect()),
    |call| Ok(call.inputs().take(call.outputs.len()).map(Tensor::alias).collect()),
)
.with_attrs(&[("gradient", AttrType::Object), ("outputs", AttrType::Int)])
.portable()
.with_axes(AxisMap::Indivisible)
.with_identities(&[Identity::SameIfAlike])
.with_decomposition(|inputs, attrs| Ok(inputs[..attrs.int("outputs") as usize].to_vec()));

pub(crate) static RECOMPUTE: Op = summary("Recompute");
pub(crate) static PAR_MAP: Op = summary("ParMap");

/// Stands on a tape for ops that have already run.
const fn summary(name: &'static str) -> Op {
    fn never_run() -> Error {
        error!(Internal, "it only stands for other ops on a tape")
    }
    Op::new(name, 0..=usize::MAX, |_, _| Err(never_run()), |_| Err(never_run()))
}

pub(crate) trait OwnGradient: Any + Send + Sync {
    /// One contribution for each input.
    fn contributions(&self, b: &mut Backward) -> Result<Vec<Contribution>>;

    /// The tangent of each output, if it has a rule for those. Otherwise forward mode transposes the contributions.
    fn tangents(&self, _call: &Forward) -> Option<Result<Vec<Option<Tensor>>>> {
        None
    }

    /// A source that was made within, and used there on the way to an output that is `reached`. A tape cannot see that
    /// part of its gradient.
    fn concealed(&self, _is_source: &dyn Fn(TensorId) -> bool, _reached: &[bool]) -> Option<TensorId> {
        None
    }

    /// Shows the tensors that it keeps, beyond the record's own.
    fn visit_saved(&self, _visit: &mut dyn FnMut(&Tensor)) {}

    /// Roughly the bytes of any records that it keeps.
    fn weight(&self) -> usize {
        0
    }
}

impl dyn OwnGradient {
    /// The attributes of a record that carries `gradient`.
    pub(crate) fn attrs(gradient: impl OwnGradient) -> Attrs {
        attrs!(gradient = Arc::new(Box::new(gradient) as Box<Self>))
    }

    /// The gradient function that these attributes carry.
    pub(crate) fn of(attrs: &Attrs) -> Option<&Self> {
        attrs.object::<Box<Self>>("gradient").map(|boxed| &**boxed)
    }

    /// The same, if it is a `T`.
    pub(crate) fn find<T: OwnGradient>(attrs: &Attrs) -> Option<&T> {
        (Self::of(attrs)? as &dyn Any).downcast_ref()
    }
}
