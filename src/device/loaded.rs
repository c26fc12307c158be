//! What is kept for a device that compiles.

use std::sync::{Arc, Mutex};

use hashbrown::HashMap;

use super::Program;
use super::buffers::Shared;
use super::executable::AnyExecutable;
use super::recent::Recent;
use super::routine::Routine;
use crate::eager::{Attrs, Line, Op};
use crate::tensor::Spec;

/// All that the routine for an op depends on.
pub(crate) struct OpCall {
    pub(crate) op: &'static Op,
    pub(crate) attrs: Attrs,
    pub(crate) inputs: Vec<Spec>,
    pub(crate) variables: Vec<usize>,
}

/// Nothing in here refers to the device, which would then never be dropped.
#[derive(Default)]
pub(super) struct Compiled {
    pub(super) ops: Recent<OpCall, Option<Arc<Loaded>>, 4096>,
    pub(super) executables: Recent<Program, Arc<dyn AnyExecutable>, 256>,
    pub(super) tiny_copies: Recent<(Spec, Vec<u8>), Shared, 256>,
    pub(super) compilations: Mutex<HashMap<Line, usize>>,
}

/// A routine that is ready to run on one device.
pub(crate) struct Loaded {
    pub(crate) routine: Routine,
    /// `None` if there is nothing to compute.
    pub(super) executable: Option<Arc<dyn AnyExecutable>>,
    pub(super) constants: Vec<Shared>,
    /// Whether the device had not seen the program before.
    pub(crate) is_new: bool,
}
