//! What tapes and accumulators ask of an op that holds functions. Its rules run tapes of their own, so they live above
//! this folder, and the op carries them.

use std::any::Any;

use crate::eager::observers::Event;
use crate::eager::{Attrs, Line, Op};
use crate::error::Result;
use crate::gradients::{GradientRegistry, Partial};
use crate::ops::views::CAST;
use crate::tensor::Tensor;

pub(crate) struct Derivatives {
    /// For each input, its total with the op's share added; then the whole gradient of each of [`Pull::sources`].
    pub(crate) gradients: fn(Pull) -> Result<Vec<Partial>>,
    /// One for each output, given one for each input.
    pub(crate) tangents: fn(&Event, Vec<Partial>) -> Result<Vec<Partial>>,
}

impl Derivatives {
    #[inline]
    pub(super) fn of(op: &Op) -> Option<&'static Self> {
        (op.composite()?.derivatives as &dyn Any).downcast_ref()
    }
}

/// Whether the levels of a stack's rows pass through the op. Those rules hand on what was saved by casting it.
pub(super) fn keeps_rows(op: &Op) -> bool {
    *op == CAST
}

/// What a backward pass needs of one input.
#[derive(Clone)]
pub(crate) enum Demand {
    Untracked,
    /// It is tracked, but leads to no source.
    Unwanted,
    /// With its gradient so far, so that a few rows can be added in place.
    Wanted(Option<Tensor>),
}

impl Demand {
    pub(crate) fn is_wanted(&self) -> bool {
        matches!(self, Self::Wanted(_))
    }

    /// Moves the gradient so far out.
    pub(crate) fn take_total(&mut self) -> Option<Tensor> {
        match self {
            Self::Wanted(total) => total.take(),
            Self::Untracked | Self::Unwanted => None,
        }
    }
}

/// One recorded call of such an op, in the backward pass.
pub(crate) struct Pull<'a> {
    pub(crate) attrs: &'a Attrs,
    pub(crate) line: Line,
    pub(crate) inputs: Vec<Tensor>,
    pub(crate) outputs: Vec<Tensor>,
    /// The gradient of each output.
    pub(crate) seeds: Vec<Partial>,
    pub(crate) demands: Vec<Demand>,
    /// The outputs that are themselves sources. Their uses within the op count too.
    pub(crate) sources: Vec<usize>,
    pub(crate) registry: &'a GradientRegistry,
}
