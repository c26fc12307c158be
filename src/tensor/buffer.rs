//! The memory that holds a tensor's elements.

use crate::kernels::pool::Block;

#[derive(Clone, Copy)]
pub(super) struct Address(pub(super) *mut u8);

// SAFETY: it travels with the `Arc` of its buffer, which is written only through a sole owner.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

/// The owner of some memory.
pub(super) enum Buffer {
    Pooled {
        _block: Block,
    },
    /// A `Vec` that was moved in.
    Adopted {
        _values: Box<dyn Send + Sync>,
    },
    /// Memory that others may read, so it is never written.
    Foreign {
        _release: Release,
    },
}

pub(super) struct Release(pub(super) Option<Box<dyn FnOnce() + Send>>);

// SAFETY: the callback is reached only by `drop`, which has exclusive access.
unsafe impl Sync for Release {}

impl Drop for Release {
    fn drop(&mut self) {
        if let Some(release) = self.0.take() {
            release();
        }
    }
}
