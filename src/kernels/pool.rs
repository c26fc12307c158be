//! Recycles memory, because the page faults of a fresh allocation cost more than most kernels.
//!
//! Small blocks return to a cache on the thread that drops them, which takes no lock. Large ones return to one arena for
//! the process, as do those that a thread's cache gives up. Both are bounded.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;

use super::arena::{ALIGNMENT, Arena, Segment};
use crate::error::{Result, error};

/// Blocks up to this size are left to the allocator, which serves them with no page faults.
const LARGEST_TINY_BLOCK: usize = 4 << 10;
const LARGEST_SMALL_BLOCK: usize = 128 << 10;
const THREAD_CACHE_BYTES: usize = 32 << 20;
/// A thread's cache keeps this much even when the arena has to grow.
const THREAD_RESERVE_BYTES: usize = 1 << 20;
const MOST_FREE_BYTES: usize = 1 << 30;

thread_local! {
    static THREAD_CACHE: RefCell<Cache> = const { RefCell::new(Cache::new(THREAD_CACHE_BYTES)) };
}
static ARENA: Mutex<Arena> = Mutex::new(Arena::new(MOST_FREE_BYTES));

/// Gives the memory of dropped tensors back to the system.
///
/// That memory is otherwise kept for new tensors, up to 1 GiB, since fresh pages cost more than most ops. Call this
/// after dropping a model, and not between steps. Each other thread still keeps up to 32 MiB of small tensors' memory.
pub fn empty_pool() {
    _ = THREAD_CACHE.try_with(|cache| cache.borrow_mut().shrink_to(0));
    arena().empty();
}

fn arena() -> MutexGuard<'static, Arena> {
    ARENA.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Aligned memory whose bytes are initialised but arbitrary. It returns to the pool when dropped.
pub(crate) struct Block(Option<Allocation>);

#[cfg(feature = "testing")]
thread_local! {
    /// The bytes in all the blocks that this thread has asked for.
    pub(crate) static REQUESTED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

impl Block {
    /// A block of at least `bytes`, or `None` if the system has no room for it.
    #[inline]
    pub(crate) fn new(bytes: usize) -> Option<Self> {
        #[cfg(feature = "testing")]
        REQUESTED.set(REQUESTED.get().wrapping_add(bytes));
        let size = rounded_up(bytes)?;
        let cached = THREAD_CACHE.try_with(|cache| cache.borrow_mut().take(size)).ok().flatten();
        cached.or_else(|| Allocation::new(size)).map(|allocation| Self(Some(allocation)))
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.0.as_ref().map_or(std::ptr::null_mut(), |allocation| allocation.start.as_ptr())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(small) = self.0.take_if(|allocation| allocation.size <= LARGEST_SMALL_BLOCK) {
            // While the thread shuts down its cache may be gone, and the block is freed.
            _ = THREAD_CACHE.try_with(|cache| cache.borrow_mut().put(small));
        }
    }
}

/// Checks that a list of `count` things, each of about `bytes`, could be made. A `Vec` that cannot grow aborts the
/// process, and a shape may count far more than memory holds, since a broadcast or an empty tensor takes none.
pub(crate) fn ensure_room(count: usize, bytes: usize, things: &str) -> Result<()> {
    // Hidden from the optimiser, which may assume that an unused allocation succeeds.
    let fits = |total| total <= THREAD_CACHE_BYTES || std::hint::black_box(Segment::new(total)).is_some();
    match count.checked_mul(bytes).is_some_and(fits) {
        true => Ok(()),
        false => Err(error!(ResourceExhausted, "cannot allocate room for {count} {things}")),
    }
}

/// A kernel's working space: a pooled slice with arbitrary contents.
pub(crate) struct Scratch<T> {
    block: Block,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Scratch<T> {
    pub(crate) fn new(len: usize) -> Self {
        let block = len.checked_mul(size_of::<T>()).and_then(Block::new);
        let block = block.unwrap_or_else(|| panic!("cannot allocate {} bytes", len as u128 * size_of::<T>() as u128));
        Self { block, len, element: PhantomData }
    }

    pub(crate) fn zeroed(len: usize) -> Self {
        let mut scratch = Self::new(len);
        scratch.fill(T::zeroed());
        scratch
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block holds `len` aligned, initialised elements, and any bytes are a valid `Pod`.
        unsafe { std::slice::from_raw_parts(self.block.as_ptr().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the block is ours alone.
        unsafe { std::slice::from_raw_parts_mut(self.block.as_ptr().cast(), self.len) }
    }
}

/// Small blocks have four sizes to each power of two, so that nearby requests share them.
#[inline]
fn rounded_up(bytes: usize) -> Option<usize> {
    let bytes = bytes.max(ALIGNMENT);
    let spare = if bytes > LARGEST_SMALL_BLOCK { LARGEST_TINY_BLOCK } else { 1 << (bytes.ilog2() - 2) } - 1;
    Some(bytes.checked_add(spare)? & !spare)
}

#[inline]
fn size_class(size: usize) -> usize {
    let octave = size.ilog2() as usize;
    4 * octave + (size >> (octave - 2) & 3)
}

struct Cache {
    /// Free blocks by size class, oldest first, each with the time at which it came back.
    classes: Vec<VecDeque<(u64, Allocation)>>,
    clock: u64,
    bytes: usize,
    limit: usize,
}

impl Cache {
    const fn new(limit: usize) -> Self {
        Self { classes: Vec::new(), clock: 0, bytes: 0, limit }
    }

    /// The newest block is the likeliest to be in the CPU's caches.
    #[inline]
    fn take(&mut self, size: usize) -> Option<Allocation> {
        let (_, allocation) =
            self.classes.get_mut(size_class(size)).filter(|_| size <= LARGEST_SMALL_BLOCK)?.pop_back()?;
        self.bytes -= size;
        Some(allocation)
    }

    #[inline]
    fn put(&mut self, allocation: Allocation) {
        let class = size_class(allocation.size);
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, VecDeque::new);
        }
        self.clock += 1;
        self.bytes += allocation.size;
        self.classes[class].push_back((self.clock, allocation));
        if self.bytes > self.limit {
            self.shrink_to(self.limit);
        }
    }

    /// Frees the oldest blocks.
    fn shrink_to(&mut self, bytes: usize) {
        while self.bytes > bytes {
            let oldest = self.classes.iter_mut().min_by_key(|class| class.front().map_or(u64::MAX, |(time, _)| *time));
            let (_, oldest) = oldest.and_then(VecDeque::pop_front).expect("the bytes are those of blocks");
            self.bytes -= oldest.size;
        }
    }
}

/// A tiny segment, or else a range of the arena. Two words, so that it travels in registers.
struct Allocation {
    start: NonNull<u8>,
    size: usize,
}

// SAFETY: an allocation is plain memory with one owner, like a `Box<[u8]>`.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    #[inline(never)]
    fn new(size: usize) -> Option<Self> {
        if size <= LARGEST_TINY_BLOCK {
            return Some(Self { start: ManuallyDrop::new(Segment::new(size)?).start, size });
        }
        let found = arena().take(size);
        let start = found.or_else(|| {
            // Blocks of sizes that are no longer asked for make room.
            _ = THREAD_CACHE.try_with(|cache| cache.borrow_mut().shrink_to(THREAD_RESERVE_BYTES));
            let mut arena = arena();
            arena.take(size).or_else(|| arena.grow(size))
        })?;
        Some(Self { start, size })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Self { start, size } = *self;
        if size <= LARGEST_TINY_BLOCK { drop(Segment { start, size }) } else { arena().give_back(start, size) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_block_is_reused() {
        let first = Block::new(5000).unwrap().as_ptr();
        assert_eq!(Block::new(4999).unwrap().as_ptr(), first);
        assert_eq!(first.addr() % ALIGNMENT, 0);
    }

    #[test]
    fn a_full_cache_gives_up_its_oldest_blocks() {
        let mut cache = Cache::new(1000);
        for size in [256, 512, 320] {
            cache.put(Allocation::new(size).unwrap());
        }
        assert_eq!(cache.bytes, 832);
        assert!(cache.take(256).is_none() && cache.take(512).is_some() && cache.take(320).is_some());
    }

    #[test]
    fn an_impossible_size_is_refused() {
        assert!(Block::new(usize::MAX).is_none() && Block::new(1 << 60).is_none());
    }
}
