//! Which backend runs an op: that of the thread's newest scope, or else that of its inputs.

use std::sync::{Arc, OnceLock};

use super::backend::{Backend, Runner, owner};
use super::context::CONTEXT;
use super::op::{Input, Line, Op};
use crate::error::Result;

/// Sends every op on this thread to a backend, or with `None` to its inputs' own, until it is dropped. Scopes may end
/// in any order.
pub(crate) struct Scope(u64);

impl Scope {
    pub(crate) fn enter(backend: Option<Arc<dyn Backend>>) -> Self {
        CONTEXT.with(|context| {
            context.in_scope.set(backend.is_some());
            let mut scopes = context.scopes.borrow_mut();
            let number = scopes.last().map_or(0, |newest| newest.0 + 1);
            scopes.push((number, backend));
            Self(number)
        })
    }

    #[inline]
    pub(crate) fn is_active() -> bool {
        CONTEXT.with(|context| context.in_scope.get())
    }

    /// Tells a tracer that a tape or an accumulator starts to track this tensor.
    #[track_caller]
    pub(crate) fn note_watched(tensor: &crate::tensor::Tensor) {
        if let Some(backend) = Self::current() {
            backend.note_watched(tensor, std::panic::Location::caller());
        }
    }

    /// Whether this thread's ops are being written down rather than run.
    pub(crate) fn is_tracing() -> bool {
        Self::current().is_some_and(|backend| backend.is_tracer())
    }

    pub(crate) fn current() -> Option<Arc<dyn Backend>> {
        Self::is_active().then(|| CONTEXT.with(|context| context.scopes.borrow().last()?.1.clone())).flatten()
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        // The backend may end with its scope, so it is dropped only once the list is free again.
        let _ended = CONTEXT.with(|context| {
            let mut scopes = context.scopes.borrow_mut();
            let ended = scopes.iter().rposition(|scope| scope.0 == self.0).map(|at| scopes.remove(at));
            context.in_scope.set(scopes.last().is_some_and(|newest| newest.1.is_some()));
            if scopes.is_empty() {
                scopes.shrink_to_fit();
            }
            ended
        });
    }
}

/// The backend that holds the kernels which are registered for main memory.
static MAIN_MEMORY: OnceLock<Arc<dyn Backend>> = OnceLock::new();

/// From now on, the op goes through that backend.
pub(crate) fn route_through(main_memory: Arc<dyn Backend>, op: &Op) {
    MAIN_MEMORY.get_or_init(|| main_memory);
    op.note_registered_kernel();
}

/// The backend that must run an op on these inputs, unless the built-in kernel does.
#[inline]
pub(super) fn backend_for(op: &'static Op, inputs: &mut [Input], line: Line) -> Result<Option<Arc<dyn Backend>>> {
    let backend = Scope::current()
        .or_else(|| inputs.iter().find_map(|input| owner(input)))
        .or_else(|| op.has_registered_kernel().then(|| MAIN_MEMORY.get().cloned())?);
    let Some(backend) = backend else { return Ok(None) };
    Ok(match backend.place(op, inputs, line)? {
        Runner::This => Some(backend),
        Runner::Other(other) => Some(other),
        Runner::Kernel => None,
    })
}
