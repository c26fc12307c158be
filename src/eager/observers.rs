//! A thread's observers: starting, pausing and hiding them, and telling them of each op.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::context::{CONTEXT, Entries, Restore};
pub(crate) use super::observer::{Derivative, Entry, Event, Fork, Observer, Pass, Role};
use super::op::{Input, Listeners, Op};
use crate::error::Result;
use crate::tensor::{Header, Tensor};

/// Keeps an observer listening until it is dropped.
pub(crate) struct Registration<O>(Rc<Entry<O>>);

/// A thread's observers at one moment. Starting or ending one makes a new list, so they may do so while being told.
#[derive(Clone)]
pub(crate) struct Audience {
    entries: Entries,
    muted_through: u64,
    hidden_through: u64,
}

static EPOCH: AtomicU64 = AtomicU64::new(0);

/// The epoch of the newest observer on any thread.
pub(crate) fn current_epoch() -> u64 {
    EPOCH.load(Relaxed)
}

/// An epoch above that of every observer so far.
pub(crate) fn next_epoch() -> u64 {
    // Epoch 1 is skipped, so that `no_grad` can hide through it on a thread that has no observer.
    EPOCH.fetch_add(2, Relaxed) + 2
}

impl<O: Observer + 'static> Registration<O> {
    /// `build` is given the observer's epoch.
    pub(crate) fn new(role: Role, build: impl FnOnce(u64) -> O) -> Self {
        let epoch = next_epoch();
        let entry = Rc::new(Entry { role, epoch, pauses: Cell::new(0), observer: build(epoch) });
        edit_entries(|entries| entries.insert(entries.partition_point(|other| other.role <= role), entry.clone()));
        Self(entry)
    }
}

impl<O> Registration<O> {
    /// Stops listening, as dropping does.
    pub(crate) fn end(&self) {
        edit_entries(|entries| entries.retain(|entry| entry.epoch != self.0.epoch));
    }
}

impl<O> std::ops::Deref for Registration<O> {
    type Target = Entry<O>;

    fn deref(&self) -> &Entry<O> {
        &self.0
    }
}

impl<O> Drop for Registration<O> {
    fn drop(&mut self) {
        self.end();
    }
}

fn edit_entries(edit: impl FnOnce(&mut Vec<Rc<Entry<dyn Observer>>>)) {
    let before = CONTEXT.with(|context| {
        let mut entries = context.observers.borrow().as_deref().unwrap_or_default().to_vec();
        edit(&mut entries);
        context.newest.set(entries.iter().map(|entry| entry.epoch).max().unwrap_or(0));
        context.observers.replace((!entries.is_empty()).then(|| entries.into()))
    });
    drop(before);
}

/// Keeps one observer from hearing of ops until it is dropped.
#[must_use = "recording resumes as soon as this is dropped"]
pub struct Paused<'a>(&'a Cell<u32>);

impl<O: ?Sized> Entry<O> {
    #[inline]
    pub(crate) fn pause(&self) -> Paused<'_> {
        self.pauses.set(self.pauses.get() + 1);
        Paused(&self.pauses)
    }
}

impl Drop for Paused<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

/// Keeps some observers from hearing of ops until it is dropped.
pub(crate) struct Hidden(Vec<Rc<Entry<dyn Observer>>>);

/// Pauses those of the listening observers that `chosen` picks.
pub(crate) fn hide(chosen: impl Fn(&Entry<dyn Observer>) -> bool) -> Hidden {
    let Some(audience) = Audience::current() else { return Hidden(Vec::new()) };
    let entries = audience.entries.iter().filter(|entry| chosen(entry) && audience.includes(entry));
    Hidden(entries.inspect(|entry| entry.pauses.set(entry.pauses.get() + 1)).cloned().collect())
}

impl Hidden {
    pub(crate) fn entries(&self) -> impl ExactSizeIterator<Item = &Entry<dyn Observer>> {
        self.0.iter().map(|entry| &**entry)
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        self.entries().for_each(|entry| drop(Paused(&entry.pauses)));
    }
}

impl Audience {
    /// `None` if there is certainly no one listening.
    #[inline]
    pub(crate) fn current() -> Option<Self> {
        CONTEXT.with(|context| {
            let muted_through = context.muted_through.get();
            if context.newest.get() <= muted_through {
                return None;
            }
            let entries = context.observers.borrow().clone()?;
            Some(Self { entries, muted_through, hidden_through: context.hidden_through.get() })
        })
    }

    #[inline]
    pub(crate) fn listening(&self) -> impl Iterator<Item = &Entry<dyn Observer>> {
        self.all().filter(|entry| self.includes(entry))
    }

    /// Every observer on the thread, listening or not.
    #[inline]
    pub(crate) fn all(&self) -> impl Iterator<Item = &Entry<dyn Observer>> {
        self.entries.iter().map(|entry| &**entry)
    }

    #[inline]
    fn includes(&self, entry: &Entry<dyn Observer>) -> bool {
        let hidden = entry.role != Role::Checker && entry.epoch <= self.hidden_through;
        entry.pauses.get() == 0 && entry.epoch > self.muted_through && !hidden
    }

    /// The audience, if anyone in it is listening.
    pub(crate) fn with_listeners() -> Option<Self> {
        Self::current().filter(|audience| audience.listening().next().is_some())
    }

    /// The audience, if a checker is in it.
    pub(crate) fn with_checkers() -> Option<Self> {
        Self::current().filter(|audience| audience.checkers().next().is_some())
    }

    /// The audience, if it has a checker that looks at derivatives.
    pub(crate) fn with_guards() -> Option<Self> {
        Self::current().filter(|audience| audience.checkers().any(Observer::checks_derivatives))
    }

    #[inline]
    pub(crate) fn checkers(&self) -> impl Iterator<Item = &dyn Observer> {
        self.listening().take_while(|entry| entry.role == Role::Checker).map(|entry| &entry.observer)
    }

    #[inline]
    pub(super) fn tell(&self, event: &Event) -> Result<()> {
        for entry in self.listening() {
            let _busy = entry.pause();
            entry.observer.observe(event)?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn may_amend(&self) -> bool {
        self.entries[0].role == Role::Checker
    }

    #[cold]
    pub(super) fn amend(&self, event: &Event) -> Result<Option<Vec<Tensor>>> {
        self.checkers().find_map(|checker| checker.amend(event).transpose()).transpose()
    }
}

impl Listeners for Audience {
    fn needs_input(&self, op: &'static Op, inputs: &[Input], index: usize) -> bool {
        self.listening().any(|entry| entry.observer.needs_input(op, inputs, index))
    }

    fn ran_on_host(&self) {
        self.checkers().for_each(Observer::ran_on_host);
    }
}

#[inline]
fn newest() -> u64 {
    CONTEXT.with(|context| context.newest.get())
}

/// Keeps every observer that exists now from hearing of ops, until the result is dropped.
#[inline]
pub(crate) fn mute() -> Restore<u64> {
    Restore::set(|context| &context.muted_through, newest())
}

/// Like [`mute`], and sets aside any `no_grad`, so that a tracer can tell one within its closure.
pub(crate) fn isolate() -> [Restore<u64>; 2] {
    [mute(), Restore::set(|context| &context.hidden_through, 0)]
}

/// Whether ops are now hidden from the tapes that are older than the last [`isolate`].
pub(crate) fn is_hiding() -> bool {
    CONTEXT.with(|context| context.hidden_through.get() != 0)
}

/// Adds up a figure for each of this thread's observers that is older than `epoch`, listening or not.
fn sum_before(epoch: u64, figure: impl Fn(&Entry<dyn Observer>) -> u32) -> u32 {
    let entries = CONTEXT.with(|context| context.observers.borrow().clone());
    entries.iter().flat_map(|all| &**all).filter(|it| it.epoch < epoch).map(|it| figure(it)).sum()
}

pub(crate) fn pauses_before(epoch: u64) -> u32 {
    sum_before(epoch, |entry| entry.pauses.get())
}

pub(crate) fn tracked_before(epoch: u64, tensor: &Header) -> bool {
    sum_before(epoch, |entry| entry.observer.tracks(tensor).into()) > 0
}

/// Runs `body` hidden from this thread's tapes and accumulators, so that what it computes is a constant to them.
///
/// A tape that is made inside `body` records as usual.
pub fn no_grad<R>(body: impl FnOnce() -> R) -> R {
    let _hidden = Restore::set(|context| &context.hidden_through, newest().max(1));
    body()
}

/// Whether the user has declared what is computed now to be constant.
#[inline]
pub(crate) fn in_no_grad() -> bool {
    CONTEXT.with(|context| context.hidden_through.get() >= context.newest.get().max(1))
}
