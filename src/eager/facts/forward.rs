//! What a tangent rule is given.

use std::borrow::Cow;

use crate::eager::Attrs;
use crate::error::Result;
use crate::tensor::Tensor;

/// One call of an op in forward mode, for a rule given to [`Op::with_tangent`](crate::Op::with_tangent) or to
/// [`custom_jvp`](crate::custom_jvp). At least one input has a tangent.
pub struct Forward<'a> {
    pub(crate) inputs: &'a [Cow<'a, Tensor>],
    pub(crate) tangents: &'a [Option<Tensor>],
    pub(crate) outputs: &'a [Tensor],
    pub(crate) attrs: &'a Attrs,
}

impl<'a> Forward<'a> {
    /// One input.
    pub fn input(&self, index: usize) -> &'a Tensor {
        &self.inputs[index]
    }

    /// The tangent of each input, where `None` is zero.
    pub fn tangents(&self) -> &'a [Option<Tensor>] {
        self.tangents
    }

    /// The tangent of one input. If it has none, this is zeros that take no memory.
    pub fn tangent(&self, index: usize) -> Tensor {
        let zeros = || Tensor::repeated(0.0, self.input(index).spec()).placed_like(self.input(index));
        self.tangents[index].clone().unwrap_or_else(zeros)
    }

    /// One output.
    pub fn output(&self, index: usize) -> &'a Tensor {
        &self.outputs[index]
    }

    /// The attributes.
    pub fn attrs(&self) -> &'a Attrs {
        self.attrs
    }
}

/// The rule of an op whose output is its first input, whatever else it does.
pub(crate) fn tangent_of_first(call: &Forward) -> Result<Vec<Option<Tensor>>> {
    Ok(call.tangents[0].iter().cloned().map(Some).collect())
}
