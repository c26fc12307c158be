//! What defines an elementwise op.

use crate::kernels::loops::Loop;
use crate::tensor::DType;

/// An elementwise op's loops.
pub(crate) struct Pointwise {
    /// Indexed by the operands' dtype. Half floats use the loop for f32.
    pub(crate) loops: [Option<Loop>; DType::ALL.len()],
    pub(crate) signature: Signature,
    /// Roughly how many additions one element takes, which decides when threads pay.
    pub(crate) cost: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Signature {
    /// The inputs and the output have one dtype.
    Same,
    /// The output is bool.
    Predicate,
    /// The first input is bool.
    Choice,
    /// The input is complex, and the output has the dtype of its parts.
    Part,
    /// The output is complex, with parts of the inputs' dtype.
    Whole,
}
