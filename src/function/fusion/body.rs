//! The nodes that a fused op stands for, which it holds as its attribute `body`.

use crate::eager::{Attrs, Call};
use crate::error::{Result, error};
use crate::function::Function;
use crate::tensor::{Spec, Tensor};

/// Inference for a fused op whose kernel was prepared from `source`. The kernel trusts the dtypes and shapes of that,
/// so no other body will do.
pub(super) fn infer(source: Option<&Function>, inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    match (source.map(Function::graph), attrs.object::<Function>("body").map(Function::graph)) {
        (Some(source), Some(body)) if std::ptr::eq(source, body) => {
            body.check_arguments(inputs)?;
            Ok(body.specs_of(&body.outputs))
        }
        _ => Err(error!(InvalidArgument, "its attributes must all be those of one node of an optimised graph")),
    }
}

/// False once a kernel has been registered for one of its ops, which may be after they were fused.
pub(super) fn has_plain_kernels(body: &Function) -> bool {
    body.ops().iter().all(|op| op.runs_as_a_plain_kernel())
}

pub(super) fn run_unfused(body: &Function, call: &Call) -> Result<Vec<Tensor>> {
    body.graph().run_kernels(call.inputs().cloned().collect())
}
