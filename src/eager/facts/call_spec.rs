//! A call of an op, without its values.

use crate::eager::Attrs;
use crate::tensor::Spec;

/// The specs and attributes of a call that has passed its op's inference.
#[derive(Clone, Copy)]
pub(crate) struct CallSpec<'a> {
    pub(crate) inputs: &'a [&'a Spec],
    pub(crate) outputs: &'a [Spec],
    pub(crate) attrs: &'a Attrs,
}

impl<'a> CallSpec<'a> {
    pub(crate) fn input(&self, index: usize) -> &'a [usize] {
        self.inputs[index].shape()
    }

    /// The shape of the first output.
    pub(crate) fn output(&self) -> &'a [usize] {
        self.outputs[0].shape()
    }
}
