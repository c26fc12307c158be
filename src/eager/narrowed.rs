//! The half-float copies of weights, so that mixed precision converts each only once.
//!
//! Only the values are kept. Every use is still a conversion of its own to tapes, so it does not matter which of them
//! were listening when the copy was made.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hashbrown::HashMap;

use super::backend::owner;
use super::scope::Scope;
use crate::tensor::{DType, Tensor, WeakView};

/// A sweep costs about as much for each entry as converting this many elements.
const ELEMENTS_PER_ENTRY: usize = 64;
/// How many views of one storage have a copy, such as the parts of a weight that was split.
const MOST_VIEWS: usize = 8;

/// Threads that need the same copy wait here for the first to make it.
pub(super) type Slot = Arc<Mutex<Option<Tensor>>>;

/// Clones share the copies.
#[derive(Clone, Default)]
pub(crate) struct Narrowed(Arc<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    by_storage: HashMap<usize, Vec<(WeakView, DType, Slot)>>,
    elements_since_sweep: usize,
}

thread_local! {
    static CURRENT: RefCell<Option<Narrowed>> = const { RefCell::new(None) };
}

/// Puts back the thread's earlier copies when it is dropped.
#[must_use]
pub(crate) struct Keeping(Option<Narrowed>);

impl Drop for Keeping {
    fn drop(&mut self) {
        drop(CURRENT.replace(self.0.take()));
    }
}

impl Narrowed {
    pub(crate) fn current() -> Option<Self> {
        CURRENT.try_with(|current| current.borrow().clone()).ok()?
    }

    /// This thread keeps its copies in `narrowed`, or nowhere, until the result is dropped.
    pub(crate) fn keep_in(narrowed: Option<Self>) -> Keeping {
        Keeping(CURRENT.replace(narrowed))
    }

    /// Drops the copies of a value that is about to change, which then can do so in place.
    pub(crate) fn forget(value: &Tensor) {
        if let Some(narrowed) = Self::current()
            && let Some(view) = value.weak_view()
        {
            let forgotten = lock(&narrowed.0).by_storage.remove(&view.storage());
            drop(forgotten);
        }
    }

    /// The place for a tensor's copy, if it may be a weight: it is watched, or a variable may hold its memory too.
    pub(super) fn slot_for(tensor: &Tensor, dtype: DType) -> Option<Slot> {
        let may_be_weight = |view: &WeakView| view.holders() > 1 || tensor.header().watched_epoch.load(Relaxed) > 0;
        // A scope would move the copy, and a tracer must write down every op.
        let stays = match (Scope::current(), owner(tensor)) {
            (Some(scope), Some(home)) => Arc::ptr_eq(&scope, &home) && !home.is_tracer(),
            (scope, _) => scope.is_none(),
        };
        let view = tensor.weak_view().filter(|view| stays && dtype.is_half() && may_be_weight(view))?;
        let narrowed = Self::current()?;
        let entries = &mut *lock(&narrowed.0);
        entries.elements_since_sweep = entries.elements_since_sweep.saturating_add(tensor.numel());
        if entries.elements_since_sweep >= ELEMENTS_PER_ENTRY * entries.by_storage.len() {
            entries.by_storage.retain(|_, copies| copies[0].0.holders() > 0);
            entries.elements_since_sweep = 0;
        }
        let copies = entries.by_storage.entry(view.storage()).or_default();
        if let Some((_, _, slot)) = copies.iter().find(|copy| copy.0 == view && copy.1 == dtype) {
            return Some(slot.clone());
        }
        // The batches of a large tensor are views too, each used once.
        if copies.len() == MOST_VIEWS {
            copies.remove(0);
        }
        let slot = Slot::default();
        copies.push((view, dtype, slot.clone()));
        Some(slot)
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
