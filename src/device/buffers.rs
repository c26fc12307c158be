//! A device's buffers, with their type erased.

use std::any::{Any, type_name};
use std::sync::Arc;

use crate::eager::backend::Remote;
use crate::error::{Result, error};
use crate::tensor::Tensor;

pub(super) type AnyBuffer = Box<dyn Any + Send + Sync>;

pub(super) fn erased<B: Send + Sync + 'static>(buffers: Vec<B>) -> Vec<AnyBuffer> {
    buffers.into_iter().map(|buffer| Box::new(buffer) as AnyBuffer).collect()
}

/// A buffer that a device's cache holds too.
#[derive(Clone)]
pub(super) struct Shared(pub(super) Arc<dyn Any + Send + Sync>);

/// A tensor in main memory is its own buffer.
pub(super) fn any_buffer_of(tensor: &Tensor) -> &dyn Any {
    let Some(Remote { value, .. }) = tensor.handle() else { return tensor };
    value.downcast_ref::<Shared>().map_or(&**value, |shared| &*shared.0)
}

pub(crate) fn buffer_of<B: 'static>(tensor: &Tensor) -> Result<&B> {
    typed(any_buffer_of(tensor))
}

pub(super) fn typed<B: 'static>(buffer: &dyn Any) -> Result<&B> {
    buffer
        .downcast_ref()
        .ok_or_else(|| error!(Internal, "the kernel takes `{}`, not this device's buffers", type_name::<B>()))
}

/// Whether nothing but this tensor can ever read its buffer on a device.
pub(crate) fn owns_its_buffer(tensor: &mut Tensor) -> bool {
    tensor.holds_its_handle_alone() && tensor.handle::<Remote>().is_some_and(|remote| !remote.value.is::<Shared>())
}
