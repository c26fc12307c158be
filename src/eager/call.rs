//! What a kernel can do with its call.

use std::borrow::Cow;

use super::attrs::Attrs;
use super::op::{Call, Kernel, Op};
use crate::error::Result;
use crate::tensor::{DType, Spec, Tensor};

impl<'a> Call<'a, '_> {
    /// The op that is called.
    pub fn op(&self) -> &'static Op {
        self.op
    }

    /// One input. It may have any strides.
    pub fn input(&self, index: usize) -> &Tensor {
        &self.inputs[index]
    }

    /// All the inputs.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = &Tensor> {
        self.inputs.iter().map(|input| &**input)
    }

    /// The attributes.
    pub fn attrs(&self) -> &'a Attrs {
        self.attrs
    }

    /// The dtype and shape that each output must have.
    pub fn output_specs(&self) -> &'a [Spec] {
        self.outputs
    }

    /// The line of the user's program that led to this call.
    pub fn location(&self) -> &'static std::panic::Location<'static> {
        self.line
    }

    /// Runs the op's own kernel.
    #[inline]
    pub(crate) fn run_kernel(&mut self) -> Result<Vec<Tensor>> {
        if let Some(formula) = self.op.complex_kernel(self.inputs.first().map(|x| x.dtype())) {
            return self.run_formula(formula);
        }
        match &self.op.kernel {
            Kernel::General { compute, .. } => compute(self),
            Kernel::Pointwise(pointwise) => pointwise.compute(self),
        }
    }

    /// Takes an input's memory, as a writable tensor, if nothing else can ever read it. The input is unreadable after.
    pub(crate) fn reuse(&mut self, index: usize) -> Option<Tensor> {
        let writable = matches!(&mut self.inputs[index], Cow::Owned(_)) && self.inputs[index].to_mut().is_writable();
        let free = writable && !self.audience.is_some_and(|it| it.needs_input(self.op, self.inputs, index));
        free.then(|| self.inputs[index].to_mut().surrender())
    }

    /// A writable tensor with an input's values: its own memory if possible, or else a contiguous copy.
    pub(crate) fn reuse_or_copy(&mut self, index: usize) -> Result<Tensor> {
        self.reuse(index).map_or_else(|| self.input(index).copied(), Ok)
    }

    pub(crate) fn is_f64(&self) -> bool {
        self.inputs().map(Tensor::spec).chain(self.outputs).any(|spec| spec.dtype() == DType::F64)
    }
}

/// The kernel of an op on floats, from a `fn kernel<T>(&mut Call) -> Result<Vec<Tensor>>` for f32 and f64.
/// It is shown half floats as f32, unless it `reads_halves` itself.
macro_rules! by_float {
    (reads_halves $kernel:ident) => {
        |call| if call.is_f64() { $kernel::<f64>(call) } else { $kernel::<f32>(call) }
    };
    ($kernel:ident) => {
        |call| if call.is_f64() { $kernel::<f64>(call) } else { call.widened($kernel::<f32>) }
    };
}

pub(crate) use by_float;
