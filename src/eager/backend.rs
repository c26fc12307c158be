//! Lets a tracer or a device stand in for the kernels.

use std::any::Any;
use std::panic::Location;
use std::sync::Arc;

use super::{Call, Input, Line, Op};
use crate::error::{OrPanic, Result};
use crate::tensor::{Handle, Spec, Tensor};

/// Runs the ops that have one of its tensors as an input, and all ops within its scope.
pub(crate) trait Backend: Any + Send + Sync {
    /// Decides who runs an op, and may replace inputs by copies that are in the right place. Observers hear of the ops
    /// that it runs.
    fn place(&self, _op: &'static Op, _inputs: &mut [Input], _line: Line) -> Result<Runner> {
        Ok(Runner::This)
    }

    /// A tensor from main memory, made fit to stand beside this backend's.
    fn adopt(self: Arc<Self>, tensor: Tensor, _line: Line) -> Result<Tensor> {
        Ok(tensor)
    }

    /// Runs with this thread's observers and scope out of sight, so it may run ordinary ops.
    fn execute(self: Arc<Self>, call: &mut Call) -> Result<Vec<Tensor>>;

    /// The values of one of its tensors, in main memory.
    #[track_caller]
    fn fetch(&self, tensor: &Tensor) -> Result<Tensor>;

    /// Whether it writes ops down, and does not run them.
    fn is_tracer(&self) -> bool {
        false
    }

    /// For a tracer, the device that one of its tensors will be on, if it is known not to be in main memory.
    fn destination(&self, _tensor: &Tensor) -> Option<Arc<dyn Backend>> {
        None
    }

    /// For a checker, the values of one of its tensors if it has any, with those of several components stacked.
    fn inspect(&self, _tensor: &Tensor) -> Option<Tensor> {
        None
    }

    /// For a tracer, where one of its tensors keeps the flag that says whether it is present as a gradient.
    fn flag_cell<'a>(&self, _tensor: &'a Tensor) -> Option<&'a std::sync::OnceLock<Tensor>> {
        None
    }

    /// For a tracer: a tape or an accumulator starts to track this tensor.
    fn note_watched(&self, _tensor: &Tensor, _line: Line) {}

    /// For a tracer, a symbol that stands for a constant, so that ops on it are not run at once.
    fn symbol_for(self: Arc<Self>, _constant: &Tensor, _line: Line) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// The full name of the device.
    fn device(&self) -> String;

    /// What to print for one of its tensors, if the values should not be fetched.
    fn summary(&self, tensor: &Tensor) -> Option<String>;
}

pub(crate) enum Runner {
    This,
    Other(Arc<dyn Backend>),
    /// The op's own kernel, still within the scope.
    Kernel,
}

/// The storage of a backend's tensor.
pub(crate) struct Remote {
    /// Whatever the backend knows the tensor by. It is dropped before the backend.
    pub(crate) value: Box<dyn Any + Send + Sync>,
    pub(crate) backend: Arc<dyn Backend>,
}

impl Remote {
    pub(crate) fn into_tensor(self, spec: Spec) -> Tensor {
        Tensor::opaque(spec, Arc::new(self))
    }
}

impl Handle for Remote {
    fn fetch(&self, tensor: &Tensor) -> Result<Tensor> {
        self.backend.fetch(tensor)
    }

    fn device(&self) -> String {
        self.backend.device()
    }

    fn summary(&self, tensor: &Tensor) -> Option<String> {
        self.backend.summary(tensor)
    }
}

/// The backend that holds a tensor, or the value of a variable.
#[inline]
pub(crate) fn owner(tensor: &Tensor) -> Option<Arc<dyn Backend>> {
    let of = |tensor: &Tensor| Some(tensor.handle::<Remote>()?.backend.clone());
    tensor.is_opaque().then(|| of(tensor).or_else(|| of(&tensor.opaque_contents()?))).flatten()
}

/// A tensor's values in main memory, for a check, with those of several components stacked. A traced one has none.
pub(crate) fn values(tensor: &Tensor) -> Option<Tensor> {
    match owner(tensor) {
        Some(backend) => backend.inspect(tensor.opaque_contents().as_ref().unwrap_or(tensor)),
        None => Some(tensor.fetched().ok()?.into_owned()),
    }
}

impl Tensor {
    /// A constant that was made in main memory, on the device of `other`.
    #[track_caller]
    #[inline]
    pub(crate) fn placed_like(self, other: &Tensor) -> Tensor {
        self.placed_on(owner(other))
    }

    #[track_caller]
    #[inline]
    pub(crate) fn placed_on(self, backend: Option<Arc<dyn Backend>>) -> Tensor {
        match backend {
            Some(backend) if !self.is_opaque() => backend.adopt(self, Location::caller()).or_panic(),
            _ => self,
        }
    }
}
