//! Tensors: their types, layout and memory, and the ways in and out. Nothing here runs an op.

mod buffer;
mod compare;
mod convert;
mod display;
mod dtype;
pub(crate) mod layout;
mod memory;
mod node;
mod spec;
mod weak;

use std::any::Any;
use std::sync::{Arc, LazyLock, OnceLock};

pub use convert::Nested;
pub(crate) use convert::read_count;
pub use dtype::{AnyElement, DType, Element};
pub(crate) use dtype::{Convert, NumberKind, with_element};
use layout::Strides;
use node::Storage;
pub(crate) use node::{Handle, Header, Identity, as_another_thread, thread_number};
pub use node::{Tensor, TensorId};
pub(crate) use spec::Shape;
pub use spec::Spec;
pub(crate) use weak::WeakView;

/// This process's rank, once it has joined a job of several.
pub(crate) static TASK: OnceLock<usize> = OnceLock::new();

/// The job and task in the names of this process's devices.
pub(crate) fn this_task() -> (&'static str, usize) {
    TASK.get().map_or(("localhost", 0), |&rank| ("worker", rank))
}

impl Tensor {
    /// The identity by which tapes know this tensor.
    #[inline]
    pub fn id(&self) -> TensorId {
        self.header().id
    }

    /// The dtype and shape together.
    #[inline]
    pub fn spec(&self) -> &Spec {
        &self.header().spec
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.spec().dtype()
    }

    /// The size of each axis. A scalar has none.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.spec().shape()
    }

    /// The shape as an array, to be taken apart: `let [batch, time, channels] = x.dims();`
    ///
    /// # Panics
    /// If the rank is not `N`.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        let Ok(dims) = self.shape().try_into() else { panic!("expected {N} axes, but the tensor is {}", self.spec()) };
        dims
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.spec().rank()
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.spec().numel()
    }

    /// How many elements apart in memory the neighbours along each axis are. Strides can be zero or negative.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.body().strides
    }

    /// Whether the elements lie in memory in row-major order, with no gaps.
    pub fn is_contiguous(&self) -> bool {
        layout::is_dense_in(self.shape(), self.strides(), 0..self.rank())
    }

    /// Whether some order of the axes is contiguous, as in a transposed or channels-last tensor.
    pub(crate) fn is_dense(&self) -> bool {
        self.is_contiguous()
            || layout::is_dense_in(self.shape(), self.strides(), layout::memory_order(self.strides()).into_iter())
    }

    pub(crate) fn device_name(&self) -> String {
        match &self.body().storage {
            Storage::Opaque(handle) => handle.device(),
            _ => format!("/job:{}/replica:0/task:{}/device:CPU:0", this_task().0, this_task().1),
        }
    }

    /// The same values and storage under a fresh id, unknown to any tape.
    pub(crate) fn alias(&self) -> Self {
        Self::from_parts(self.spec().clone(), Strides::from_slice(self.strides()), self.body().storage.clone())
    }

    /// Whether this is an opaque tensor with no clone or alias.
    pub(crate) fn holds_its_handle_alone(&mut self) -> bool {
        match self.body_mut().map(|body| &mut body.storage) {
            Some(Storage::Opaque(handle)) => Arc::get_mut(handle).is_some(),
            _ => false,
        }
    }

    /// A tensor whose elements are kept by someone else.
    pub(crate) fn opaque(spec: Spec, handle: Arc<dyn Handle>) -> Self {
        let strides = layout::row_major(spec.shape());
        Self::from_parts(spec, strides, Storage::Opaque(handle))
    }

    #[inline]
    pub(crate) fn is_opaque(&self) -> bool {
        matches!(self.body().storage, Storage::Opaque(_))
    }

    /// The handle of an opaque tensor, if it is an `H`.
    #[inline]
    pub(crate) fn handle<H: Handle>(&self) -> Option<&H> {
        match &self.body().storage {
            Storage::Opaque(handle) => (&**handle as &dyn Any).downcast_ref(),
            _ => None,
        }
    }

    /// For a variable's handle, the value if that is opaque too.
    pub(crate) fn opaque_contents(&self) -> Option<Self> {
        match &self.body().storage {
            Storage::Opaque(handle) => handle.opaque_contents(),
            _ => None,
        }
    }

    /// Stands in for a tensor that was not kept. Reading it panics.
    pub(crate) fn absent() -> &'static Self {
        static ABSENT: LazyLock<Tensor> =
            LazyLock::new(|| Tensor::from_parts(Spec::scalar(DType::Bool), Strides::new(), Storage::Gone));
        &ABSENT
    }
}

impl AsRef<Tensor> for Tensor {
    fn as_ref(&self) -> &Tensor {
        self
    }
}
