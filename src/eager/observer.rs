//! What a tape, an accumulator or a checker is told of each op.

use std::any::Any;
use std::cell::Cell;

use super::attrs::Attrs;
use super::op::{Input, Line, Op};
use crate::error::Result;
use crate::tensor::{Header, Tensor};

/// An op that has just run.
pub(crate) struct Event<'a> {
    pub(crate) op: &'static Op,
    /// Only those that the observer said it needs are sure to be readable.
    pub(crate) inputs: &'a [Input<'a>],
    pub(crate) attrs: &'a Attrs,
    pub(crate) outputs: &'a [Tensor],
    pub(crate) line: Line,
}

/// Which way derivatives flow.
#[derive(Clone, Copy)]
pub(crate) enum Pass {
    Backward,
    Tangent,
}

impl Pass {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Backward => "backward",
            Self::Tangent => "tangent",
        }
    }

    pub(crate) fn result_name(self) -> &'static str {
        match self {
            Self::Backward => "gradient of input",
            Self::Tangent => "tangent of output",
        }
    }
}

/// A derivative that an op's rule has just given.
pub(crate) struct Derivative<'a> {
    pub(crate) op: &'static Op,
    pub(crate) attrs: &'a Attrs,
    pub(crate) line: Line,
    pub(crate) pass: Pass,
    /// Which input's gradient, or which output's tangent, `result` is.
    pub(crate) index: usize,
    pub(crate) result: &'a Tensor,
    /// What the rule could read, each with its role and its index in that role.
    pub(crate) operands: &'a [(&'static str, usize, &'a Tensor)],
}

pub(crate) trait Observer: Any {
    /// Whether `observe` will read or keep the values of an input. If not, the kernel may write over them.
    fn needs_input(&self, _op: &'static Op, _inputs: &[Input], _index: usize) -> bool {
        true
    }

    /// It does not hear of the ops that it runs here, though the other observers do.
    fn observe(&self, event: &Event) -> Result<()>;

    /// Whether a derivative could pass through this tensor.
    fn tracks(&self, _tensor: &Header) -> bool {
        false
    }

    /// For checkers: a kernel is about to run. Elementwise ops on scalars do not announce themselves.
    fn starting(&self, _op: &'static Op, _inputs: &[Input]) {}

    /// For checkers: the device that was given the op that is running has left it to the built-in kernel.
    fn ran_on_host(&self) {}
    /// For checkers: outputs to take the place of an op's own, once every observer has heard of those.
    fn amend(&self, _event: &Event) -> Result<Option<Vec<Tensor>>> {
        Ok(None)
    }

    /// Whether it is a checker that must be shown each derivative, which keeps sums from being made in place.
    fn checks_derivatives(&self) -> bool {
        false
    }

    /// For such checkers.
    fn observe_derivative(&self, _step: &Derivative) {}

    /// For checkers: a way to do the same work on another thread.
    fn fork(&self) -> Option<Fork> {
        None
    }
}

/// Starts an observer on the thread that calls it, which listens until the result is dropped.
pub(crate) type Fork = Box<dyn Fn() -> Box<dyn Any> + Sync>;

/// Observers hear of an op in this order, and within a role, oldest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// Sees through [`no_grad`].
    Checker,
    Tape,
    Accumulator,
}

/// An observer and its standing on its thread.
pub(crate) struct Entry<O: ?Sized> {
    pub(crate) role: Role,
    /// Observers on all threads are numbered in the order in which they start.
    pub(crate) epoch: u64,
    pub(super) pauses: Cell<u32>,
    pub(crate) observer: O,
}
