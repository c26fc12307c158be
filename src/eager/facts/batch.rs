//! What a batching rule is given.

use super::call_spec::CallSpec;
use crate::eager::Attrs;
use crate::error::Result;
use crate::tensor::{Spec, Tensor};

type SameOp<'a> = &'a dyn Fn(Vec<Tensor>, &Attrs) -> Result<Vec<Tensor>>;

/// One call of an op within [`vmap`](crate::function::vmap), for a rule given to
/// [`Op::with_batching`](crate::Op::with_batching).
pub struct Batch<'a> {
    /// The call for one example.
    pub(crate) example: CallSpec<'a>,
    pub(crate) inputs: Vec<Tensor>,
    /// Which inputs have the batch as their first axis. The others are the same for every example.
    pub(crate) batched: Vec<bool>,
    pub(crate) size: usize,
    /// Calls the same op, at the same line.
    pub(crate) call: SameOp<'a>,
}

impl<'a> Batch<'a> {
    /// How many examples there are.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The inputs. Each has the batch as its first axis, unless it is [shared](Self::is_shared).
    pub fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    /// Whether an input is the same for every example, and so has no axis for the batch.
    pub fn is_shared(&self, index: usize) -> bool {
        !self.batched[index]
    }

    /// The attributes of the call for one example.
    pub fn attrs(&self) -> &'a Attrs {
        self.example.attrs
    }

    /// The dtype and shape of each output for one example.
    pub fn output_specs(&self) -> &'a [Spec] {
        self.example.outputs
    }

    /// A shape with the batch axis before it.
    pub(crate) fn of_each(&self, shape: &[usize]) -> Vec<usize> {
        [&[self.size], shape].concat()
    }

    /// Calls the op on the inputs as they now are. It hands them over, so that their memory can be reused.
    pub(crate) fn run(&mut self, attrs: &Attrs) -> Result<Vec<Tensor>> {
        (self.call)(std::mem::take(&mut self.inputs), attrs)
    }
}
