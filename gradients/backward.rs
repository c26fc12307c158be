//! What a gradient function is given.

use std::any::Any;
use std::cell::OnceCell;
use std::fmt;

use crate::eager::{Attrs, Op};
use crate::tensor::{Header, Identity, Spec, Tensor};

/// An input or output of a recorded op.
#[derive(Clone)]
pub(crate) struct Edge {
    pub(crate) held: Held,
    /// Where the tape keeps the tensor's gradient.
    pub(crate) slot: u32,
    /// Whether a gradient could pass through it when the op ran.
    pub(crate) tracked: bool,
    /// For an input, whether it leads to a source of this backward pass.
    pub(crate) wanted: bool,
}

#[derive(Clone)]
pub(crate) enum Held {
    Value(Tensor),
    Identity(Identity),
}

impl Held {
    #[inline]
    pub(crate) fn new(tensor: &Tensor, save: bool) -> Self {
        if save { Self::Value(tensor.clone()) } else { Self::Identity(tensor.identity()) }
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        match self {
            Self::Value(tensor) => tensor.header(),
            Self::Identity(identity) => identity,
        }
    }

    #[inline]
    pub(crate) fn value(&self) -> Option<&Tensor> {
        match self {
            Self::Value(tensor) => Some(tensor),
            Self::Identity(_) => None,
        }
    }
}

/// The gradient of one output.
pub(crate) struct Upstream {
    given: Option<Tensor>,
    zeros: OnceCell<Tensor>,
}

impl Upstream {
    #[inline]
    pub(crate) fn new(given: Option<Tensor>) -> Self {
        Self { given, zeros: OnceCell::new() }
    }
}

/// One recorded op as its gradient function sees it: the gradients of its outputs, and what was saved.
pub struct Backward<'a> {
    pub(crate) op: &'static Op,
    pub(crate) attrs: &'a Attrs,
    pub(crate) inputs: &'a [Edge],
    pub(crate) outputs: &'a [Edge],
    pub(crate) upstream: &'a mut [Upstream],
    /// The `GradientRegistry` of this pass, for a function that runs a pass of its own.
    pub(crate) registry: &'a (dyn Any + Send + Sync),
}

impl fmt::Debug for Backward<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backward").field("op", self.op).finish_non_exhaustive()
    }
}

impl<'a> Backward<'a> {
    /// The gradient of an output. If it has none, this is zeros that take no memory.
    pub fn upstream(&self, output: usize) -> &Tensor {
        let zeros = || self.upstream[output].zeros.get_or_init(|| Tensor::repeated(0.0, self.output_spec(output)));
        self.try_upstream(output).unwrap_or_else(zeros)
    }

    /// The gradient of an output, or `None` if it has none, so that work on zeros can be skipped.
    pub fn try_upstream(&self, output: usize) -> Option<&Tensor> {
        self.upstream[output].given.as_ref()
    }

    /// The gradient of the only output, by value, so that its memory can be reused.
    #[inline]
    pub(crate) fn take_upstream(&mut self) -> Tensor {
        self.upstream[0].given.take().expect("a gradient function runs only if an output has a gradient")
    }

    /// The value of an input.
    ///
    /// # Panics
    /// Unless the function's [`Saves`](crate::Saves) named it.
    #[track_caller]
    pub fn input(&self, index: usize) -> &'a Tensor {
        self.saved(&self.inputs[index], "input", index)
    }

    /// The value of an output.
    ///
    /// # Panics
    /// Unless the function's [`Saves`](crate::Saves) named it.
    #[track_caller]
    pub fn output(&self, index: usize) -> &'a Tensor {
        self.saved(&self.outputs[index], "output", index)
    }

    #[track_caller]
    fn saved(&self, edge: &'a Edge, kind: &str, index: usize) -> &'a Tensor {
        let Some(value) = edge.held.value() else {
            panic!("the gradient of {:?} reads {kind} {index}, which its `Saves` does not name", self.op)
        };
        value
    }

    /// The dtype and shape of an input.
    #[inline]
    pub fn input_spec(&self, index: usize) -> &'a Spec {
        &self.inputs[index].held.header().spec
    }

    /// The dtype and shape of an output.
    pub fn output_spec(&self, index: usize) -> &'a Spec {
        &self.outputs[index].held.header().spec
    }

    /// How many inputs the op had.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// How many outputs the op had.
    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    /// The op's attributes.
    pub fn attrs(&self) -> &'a Attrs {
        self.attrs
    }

    /// Whether an input leads to a source. If not, its contribution is ignored, and may be `None`.
    #[inline]
    pub fn wants(&self, input: usize) -> bool {
        self.inputs[input].wanted
    }

    /// Computes an input's contribution only if it is [wanted](Self::wants).
    pub fn if_wanted<T>(&self, input: usize, contribution: impl FnOnce() -> T) -> Option<T> {
        self.wants(input).then(contribution)
    }
}
