//! Knowing a tensor's values again without keeping them.

use std::sync::{Arc, Weak};

use super::buffer::Buffer;
use super::layout::Strides;
use super::node::Storage;
use super::{Spec, Tensor};

/// The elements that a tensor shows. It does not keep them alive, but nothing writes over them while it lives. So two
/// that are equal stand for equal values.
pub(crate) struct WeakView {
    storage: Weak<dyn Send + Sync>,
    start: usize,
    spec: Spec,
    strides: Strides,
}

impl Tensor {
    /// `None` for a single element, and for memory that others may write.
    pub(crate) fn weak_view(&self) -> Option<WeakView> {
        let (storage, start): (Arc<dyn Send + Sync>, _) = match &self.body().storage {
            Storage::Memory(buffer, _) if matches!(**buffer, Buffer::Foreign { .. }) => return None,
            Storage::Memory(buffer, start) => (buffer.clone(), start.0.addr()),
            Storage::Opaque(handle) => (handle.clone(), 0),
            Storage::Inline(_) | Storage::Gone => return None,
        };
        let (spec, strides) = (self.spec().clone(), Strides::from_slice(self.strides()));
        Some(WeakView { storage: Arc::downgrade(&storage), start, spec, strides })
    }
}

impl WeakView {
    /// A number that no other storage has while this lives.
    pub(crate) fn storage(&self) -> usize {
        self.storage.as_ptr().addr()
    }

    /// How many tensors share the storage, not counting their clones.
    pub(crate) fn holders(&self) -> usize {
        self.storage.strong_count()
    }
}

impl PartialEq for WeakView {
    fn eq(&self, other: &Self) -> bool {
        (self.storage(), self.start, &self.spec, &self.strides)
            == (other.storage(), other.start, &other.spec, &other.strides)
    }
}
