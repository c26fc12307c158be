//! The counted allocation behind a tensor.
//!
//! It works like an `Arc`, with two differences that make a recorded scalar op several times cheaper. A weak
//! reference, an [`Identity`], can still read the id, dtype and shape once the data is gone, so a tape copies none of
//! them. And nodes are recycled through a list on each thread.

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::Spec;
use super::buffer::{Address, Buffer};
use super::layout::Strides;
use crate::error::Result;
use crate::kernels::simd::prefetch;

/// Tensors are counted in the low half of a word and identities in the high half.
const TENSOR: u64 = 1;
/// All the tensors together hold one identity.
const IDENTITY: u64 = 1 << 32;
const UNIQUE: u64 = TENSOR + IDENTITY;
const OVERFLOW: u64 = UNIQUE << 31;
const IDS_IN_A_BLOCK: u64 = 1 << 16;
/// Some 20 MiB on each thread.
const MOST_SPARE_NODES: usize = 1 << 17;

/// Tells a tensor from every other in the process. Clones share it; every op's output has a fresh one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TensorId(u64);

impl std::fmt::Display for TensorId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// The part of a tensor that outlives its data.
pub(crate) struct Header {
    pub(crate) id: TensorId,
    pub(crate) spec: Spec,
    /// The epoch of the newest tape that could have been tracking an ancestor, or 0.
    pub(crate) inherited_epoch: u64,
    /// The epoch of the newest tape that has watched this tensor, or 0.
    pub(crate) watched_epoch: AtomicU64,
    /// The [`thread_number`] of its maker.
    pub(crate) thread: u32,
    /// Where the first tape to record this tensor keeps it, which spares that tape a hash map.
    pub(crate) slot_hint: AtomicU32,
}

pub(super) struct Body {
    pub(super) strides: Strides,
    pub(super) storage: Storage,
}

struct Counted {
    counts: AtomicU64,
    header: Header,
    body: UnsafeCell<ManuallyDrop<Body>>,
}

/// An immutable array of any rank and [`DType`](super::DType). Clones and views share its memory.
///
/// ```
/// use gradtape::prelude::*;
///
/// let x = Tensor::new([[1.0f32, 2.0], [3.0, 4.0]]);
/// let y = (&x * 2.0).sum(-1);
/// assert_eq!(y.to_vec::<f32>(), [6.0, 14.0]);
/// ```
///
/// # Panics
///
/// A wrong shape, axis or dtype is a bug in the caller: every op panics for one at the caller's line, with the op's
/// type and its inputs' shapes and dtypes. [`run_op`](crate::run_op) returns the same as an error.
pub struct Tensor(NonNull<Counted>);

/// A weak reference to a tensor, which keeps its [`Header`] and none of its data.
pub(crate) struct Identity(NonNull<Counted>);

// SAFETY: the counts are atomic, the header and body are `Send + Sync`, and they change only through a sole owner.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}
// SAFETY: as above.
unsafe impl Send for Identity {}
// SAFETY: as above.
unsafe impl Sync for Identity {}
impl UnwindSafe for Tensor {}
impl RefUnwindSafe for Tensor {}

impl Tensor {
    #[inline(always)]
    pub(super) fn from_parts(spec: Spec, strides: Strides, storage: Storage) -> Self {
        Self::in_new_node(|| (spec, strides, storage))
    }

    /// The parts are made last, so that they can be written straight into the node.
    #[inline(always)]
    pub(super) fn in_new_node(parts: impl FnOnce() -> (Spec, Strides, Storage)) -> Self {
        let node = SPARE_NODES.try_with(SpareNodes::pop).ok().flatten().unwrap_or_else(allocate);
        let (id, thread) = (fresh_id(), thread_number());
        let (spec, strides, storage) = parts();
        let header = Header {
            id,
            spec,
            inherited_epoch: 0,
            watched_epoch: AtomicU64::new(0),
            thread,
            slot_hint: AtomicU32::new(u32::MAX),
        };
        let body = UnsafeCell::new(ManuallyDrop::new(Body { strides, storage }));
        // SAFETY: the memory is ours, and has a node's layout.
        unsafe { node.write(Counted { counts: AtomicU64::new(UNIQUE), header, body }) };
        Self(node)
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        &node(&self.0).header
    }

    #[inline]
    pub(super) fn body(&self) -> &Body {
        // SAFETY: the body lives as long as any tensor, and `body_mut` needs the only one.
        unsafe { &*node(&self.0).body.get() }
    }

    /// `None` if the tensor has clones. Identities do not matter, since they never reach the body.
    #[inline]
    pub(super) fn body_mut(&mut self) -> Option<&mut Body> {
        let node = node(&self.0);
        // SAFETY: there is no other tensor, and this one is borrowed mutably.
        (node.counts.load(Acquire) % IDENTITY == TENSOR).then(|| unsafe { &mut **node.body.get() })
    }

    /// `None` if anything else refers to the tensor.
    #[inline]
    pub(crate) fn header_mut(&mut self) -> Option<&mut Header> {
        // SAFETY: there is no other reference to the node.
        if node(&self.0).counts.load(Acquire) == UNIQUE { Some(unsafe { &mut self.0.as_mut().header }) } else { None }
    }

    /// How many clones of the tensor exist, this one included.
    #[inline]
    pub(crate) fn clone_count(&self) -> u64 {
        node(&self.0).counts.load(Acquire) % IDENTITY
    }

    #[inline]
    pub(crate) fn identity(&self) -> Identity {
        Identity(counted(self.0, IDENTITY))
    }
}

impl Identity {
    /// Whether any clone of the tensor exists.
    #[inline]
    pub(crate) fn is_alive(&self) -> bool {
        !node(&self.0).counts.load(Acquire).is_multiple_of(IDENTITY)
    }
}

impl Deref for Identity {
    type Target = Header;

    #[inline]
    fn deref(&self) -> &Header {
        &node(&self.0).header
    }
}

impl Header {
    /// Asks for the tensor's node to be brought into the cache.
    #[inline]
    pub(crate) fn prefetch(&self) {
        prefetch_node(std::ptr::from_ref(self).wrapping_byte_sub(std::mem::offset_of!(Counted, header)).cast());
    }
}

#[inline]
fn prefetch_node(node: *const Counted) {
    prefetch(node, size_of::<Counted>());
    // A node need not start on a cache line.
    prefetch(node.wrapping_add(1).wrapping_byte_sub(1), 1);
}

impl Clone for Tensor {
    #[inline]
    fn clone(&self) -> Self {
        Self(counted(self.0, TENSOR))
    }
}

impl Clone for Identity {
    #[inline]
    fn clone(&self) -> Self {
        Self(counted(self.0, IDENTITY))
    }
}

impl Drop for Tensor {
    #[inline]
    fn drop(&mut self) {
        let counts = &node(&self.0).counts;
        // Atomic updates are much of a scalar op's cost, and the last tensor needs at most one.
        let held = if counts.load(Acquire) % IDENTITY == TENSOR {
            UNIQUE
        } else if counts.fetch_sub(TENSOR, AcqRel) % IDENTITY == TENSOR {
            IDENTITY
        } else {
            return;
        };
        // SAFETY: this was the last tensor, and `held` is what it still counts for.
        unsafe { drop_body(self.0, held) }
    }
}

impl Drop for Identity {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: an identity counts for this much.
        unsafe { release(self.0, IDENTITY) }
    }
}

/// # Safety
/// No other tensor may refer to the node, and as for [`release`].
#[inline(never)]
unsafe fn drop_body(pointer: NonNull<Counted>, held: u64) {
    // SAFETY: only tensors reach the body.
    unsafe {
        ManuallyDrop::drop(&mut *node(&pointer).body.get());
        release(pointer, held);
    }
}

/// # Safety
/// The caller must own `held` of the node's counts, and gives them up.
#[inline]
unsafe fn release(pointer: NonNull<Counted>, held: u64) {
    let counts = &node(&pointer).counts;
    if counts.load(Acquire) == held || counts.fetch_sub(held, AcqRel) == held {
        // SAFETY: this was the last reference, and the body is gone already.
        unsafe { std::ptr::drop_in_place(&raw mut (*pointer.as_ptr()).header) };
        if SPARE_NODES.try_with(|spare| spare.push(pointer)) != Ok(true) {
            deallocate(pointer);
        }
    }
}

#[inline]
fn node(pointer: &NonNull<Counted>) -> &Counted {
    // SAFETY: the pointer is borrowed from a tensor or an identity, which keeps the node alive.
    unsafe { pointer.as_ref() }
}

#[inline]
fn counted(pointer: NonNull<Counted>, reference: u64) -> NonNull<Counted> {
    if node(&pointer).counts.fetch_add(reference, Relaxed) & OVERFLOW != 0 {
        std::process::abort(); // As `Arc` does: going on could free a node that is in use.
    }
    pointer
}

thread_local! {
    static NEXT_ID: Cell<u64> = const { Cell::new(0) };
    static THREAD_NUMBER: Cell<u32> = const { Cell::new(0) };
    static SPARE_NODES: SpareNodes = const { SpareNodes { first: Cell::new(None), count: Cell::new(0) } };
}

/// Threads take ids a block at a time, so that they do not contend.
#[inline]
fn fresh_id() -> TensorId {
    static NEXT_BLOCK: AtomicU64 = AtomicU64::new(0);
    let mut id = NEXT_ID.get();
    if id.is_multiple_of(IDS_IN_A_BLOCK) {
        id = NEXT_BLOCK.fetch_add(IDS_IN_A_BLOCK, Relaxed);
    }
    NEXT_ID.set(id + 1);
    TensorId(id)
}

#[inline]
pub(crate) fn thread_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    if THREAD_NUMBER.get() == 0 {
        THREAD_NUMBER.set(NEXT.fetch_add(1, Relaxed));
    }
    THREAD_NUMBER.get()
}

/// Runs `body` under a [`thread_number`] of its own, so that what it makes is told apart from all else.
pub(crate) fn as_another_thread<R>(body: impl FnOnce() -> R) -> R {
    struct Restore(u32);
    impl Drop for Restore {
        fn drop(&mut self) {
            THREAD_NUMBER.set(self.0);
        }
    }
    let _restore = Restore(THREAD_NUMBER.replace(0));
    body()
}

fn allocate() -> NonNull<Counted> {
    NonNull::from(Box::leak(Box::<Counted>::new_uninit())).cast()
}

fn deallocate(node: NonNull<Counted>) {
    // SAFETY: the memory came from `allocate`, and holds nothing.
    drop(unsafe { Box::from_raw(node.cast::<MaybeUninit<Counted>>().as_ptr()) });
}

/// Empty nodes, each holding the address of the next.
struct SpareNodes {
    first: Cell<Option<NonNull<Counted>>>,
    count: Cell<usize>,
}

impl SpareNodes {
    #[inline]
    fn pop(&self) -> Option<NonNull<Counted>> {
        let node = self.first.get()?;
        // SAFETY: `push` wrote the link.
        let next: Option<NonNull<Counted>> = unsafe { node.cast().read() };
        // A long tape outgrows the caches, and its atomic counts wait for every store that misses.
        next.inspect(|next| prefetch_node(next.as_ptr()));
        self.first.set(next);
        self.count.set(self.count.get() - 1);
        Some(node)
    }

    #[inline]
    fn push(&self, node: NonNull<Counted>) -> bool {
        let has_room = self.count.get() < MOST_SPARE_NODES;
        if has_room {
            // SAFETY: the node is empty, and large and aligned enough for a pointer.
            unsafe { node.cast().write(self.first.replace(Some(node))) };
            self.count.set(self.count.get() + 1);
        }
        has_room
    }
}

impl Drop for SpareNodes {
    fn drop(&mut self) {
        std::iter::from_fn(|| self.pop()).for_each(deallocate);
    }
}

/// Where a tensor's elements are.
#[derive(Clone)]
pub(super) enum Storage {
    /// At most one element, however often it is repeated, with no allocation of its own.
    Inline(u64),
    /// Shared memory, and the address in it of the element at index zero.
    Memory(Arc<Buffer>, Address),
    /// Nothing that a kernel can read as an array.
    Opaque(Arc<dyn Handle>),
    /// The memory has become an output's, or was never saved.
    Gone,
}

impl Storage {
    /// Whether the memory may be written, given that one tensor alone holds this storage.
    pub(super) fn is_exclusive(&mut self) -> bool {
        match self {
            Self::Inline(_) => true,
            Self::Memory(buffer, _) => Arc::get_mut(buffer).is_some_and(|it| !matches!(it, Buffer::Foreign { .. })),
            Self::Opaque(_) | Self::Gone => false,
        }
    }
}

/// What stands in for the elements of a variable's handle, a traced tensor or a tensor on another device.
pub(crate) trait Handle: Any + Send + Sync {
    /// The values of `tensor`, which holds this handle, as a tensor in main memory.
    #[track_caller]
    fn fetch(&self, tensor: &Tensor) -> Result<Tensor>;

    /// The full name of the device.
    fn device(&self) -> String;

    /// For a variable whose value is itself opaque, that value.
    fn opaque_contents(&self) -> Option<Tensor> {
        None
    }

    /// What to print in place of the values, if they should not be fetched.
    fn summary(&self, _tensor: &Tensor) -> Option<String> {
        None
    }
}
