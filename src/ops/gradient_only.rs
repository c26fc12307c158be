//! Ops that return their input, and act on its gradient alone.

use std::sync::Arc;

use super::decomposing::is;
use super::{identity, like_input, ordered, same_differentiable};
use crate::eager::facts::{AxisMap, View, tangent_of_first};
use crate::eager::{AttrType, Attrs, Call, Op, attrs, define_ops, run};
use crate::error::{Fallible, Result, ensure, error};
use crate::tensor::{Spec, Tensor};

const INSPECTOR: &[(&str, AttrType)] = &[("inspector", AttrType::Object)];

define_ops!(
    pub(crate) static CLIP_GRADIENT: Op = Op::new("ClipGradient", 1..=1, infer_clip, identity)
        .with_attrs(&[("limit", AttrType::Float)])
        .portable()
        .with_axes(AxisMap::Leading(0))
        .with_tangent(tangent_of_first)
        .with_view(View::WHOLE)
        .with_primitive(is!(Identity));

    pub(crate) static SCALE_GRADIENT: Op = Op::new("ScaleGradient", 1..=1, like_float, identity)
        .with_attrs(&[("factor", AttrType::Float)])
        .portable()
        .with_axes(AxisMap::Leading(0))
        .with_symmetric_jacobian()
        .with_view(View::WHOLE)
        .with_primitive(is!(Identity));

    /// Marks the results of a decomposed function, whose ops no longer say how gradients pass.
    pub(crate) static DECOMPOSED: Op = Op::new("Decomposed", 1..=1, like_input, identity)
        .portable()
        .with_primitive(is!(Identity))
        .with_axes(AxisMap::Leading(0));
);

// These hold a closure, so they cannot be run by name. Under `vmap` it is shown one example at a time.
pub(crate) static INSPECT_GRADIENT: Op = Op::new("InspectGradient", 1..=1, like_float, identity)
    .with_attrs(INSPECTOR)
    .portable()
    .with_axes(AxisMap::Indivisible)
    .with_tangent(tangent_of_first)
    .with_primitive(is!(Identity));
/// Shows its input to the closure. It is an op so that a traced backward pass does so at every call.
pub(crate) static INSPECT: Op = Op::new("Inspect", 1..=1, like_input, inspect)
    .with_attrs(INSPECTOR)
    .stateful()
    .with_axes(AxisMap::Indivisible)
    .with_tangent(tangent_of_first)
    .on_host();

type GradientInspector = Box<dyn Fn(&Tensor) -> Result<()> + Send + Sync>;

impl Tensor {
    /// The same values, with each element of their gradient clamped to `±limit`.
    ///
    /// Clamping is not linear, so it has no counterpart in forward mode: tangents pass unchanged.
    ///
    /// # Panics
    /// If `limit` is negative or NaN.
    #[track_caller]
    pub fn clip_gradient(&self, limit: f64) -> Tensor {
        run(&CLIP_GRADIENT, [self.into()], attrs!(limit = limit))
    }

    /// The same values, as if their derivative were `factor` in every mode. A factor of -1 reverses the gradient.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (y, dx) = value_and_grad(&Tensor::new(3.0), |x| x.scale_gradient(-0.5).square())?;
    /// assert_eq!((y.item::<f64>(), dx.item::<f64>()), (9.0, -3.0));
    /// # Ok::<(), gradtape::Error>(())
    /// ```
    #[track_caller]
    pub fn scale_gradient(&self, factor: f64) -> Tensor {
        run(&SCALE_GRADIENT, [self.into()], attrs!(factor = factor))
    }

    /// The same values, whose gradient is shown to `inspector` in each backward pass that computes one.
    ///
    /// If `inspector` returns an error, so does that pass.
    #[track_caller]
    pub fn inspect_gradient<R: Fallible<()>>(
        &self,
        inspector: impl Fn(&Tensor) -> R + Send + Sync + 'static,
    ) -> Tensor {
        let inspector: GradientInspector = Box::new(move |gradient| inspector(gradient).into_result());
        run(&INSPECT_GRADIENT, [self.into()], attrs!(inspector = Arc::new(inspector)))
    }
}

fn like_float(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    same_differentiable(inputs)?;
    like_input(inputs, attrs)
}

fn infer_clip(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    ensure!(attrs.float("limit") >= 0.0, "the limit must be 0 or more, but is {}", attrs.float("limit"));
    ordered(inputs[0])?;
    like_float(inputs, attrs)
}

fn inspect(call: &mut Call) -> Result<Vec<Tensor>> {
    let inspector =
        call.attrs.object::<GradientInspector>("inspector").ok_or_else(|| error!(Internal, "it has no closure"))?;
    inspector(call.input(0))?;
    identity(call)
}
