//! All that a thread's ops depend on besides their inputs: who observes them, where they run, which pass they belong
//! to, and the modes that are in force.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::Arc;

use smallvec::SmallVec;

use super::backend::Backend;
use super::observer::{Entry, Observer, Pass};
use super::op::{Line, Op};
use crate::tensor::DType;

/// One thread's context. Every scalar op reads it, so it has no destructor and needs no check that it is still there.
/// Its lists hold no memory once their last guard is dropped.
pub(super) struct Context {
    pub(super) observers: ManuallyDrop<RefCell<Option<Entries>>>,
    /// The epoch of the newest live observer, or 0.
    pub(super) newest: Cell<u64>,
    /// Observers up to this epoch hear nothing.
    pub(super) muted_through: Cell<u64>,
    /// Tapes and accumulators up to this epoch hear nothing. It is 0 only outside `no_grad`.
    pub(super) hidden_through: Cell<u64>,
    /// Oldest first.
    pub(super) scopes: ManuallyDrop<RefCell<SmallVec<[OpenScope; 4]>>>,
    /// Whether the newest scope has a backend, for a cheaper test on the hot path.
    pub(super) in_scope: Cell<bool>,
    stage: Cell<Stage>,
    /// While a graph runs an op that was traced from a derivative's rule.
    resumed: Cell<Option<Differentiated>>,
    modes: Cell<Modes>,
    /// The address of the registered kernel that is running.
    kernel: Cell<usize>,
}

pub(super) type Entries = Rc<[Rc<Entry<dyn Observer>>]>;
/// A scope's number and backend.
type OpenScope = (u64, Option<Arc<dyn Backend>>);

thread_local! {
    pub(super) static CONTEXT: Context = const {
        Context {
            observers: ManuallyDrop::new(RefCell::new(None)),
            newest: Cell::new(0),
            muted_through: Cell::new(0),
            hidden_through: Cell::new(0),
            scopes: ManuallyDrop::new(RefCell::new(SmallVec::new_const())),
            in_scope: Cell::new(false),
            stage: Cell::new(Stage::FORWARD),
            resumed: Cell::new(None),
            modes: Cell::new(Modes { strong_zeros: false, per_replica: false, autocast: None, without_values: false }),
            kernel: Cell::new(0),
        }
    };
}

/// Sets one field of the context until it is dropped.
#[must_use]
pub(crate) struct Restore<T: Copy>(fn(&Context) -> &Cell<T>, T);

impl<T: Copy> Restore<T> {
    #[inline(always)]
    pub(super) fn set(field: fn(&Context) -> &Cell<T>, value: T) -> Self {
        Self(field, CONTEXT.with(|context| field(context).replace(value)))
    }
}

impl<T: Copy> Drop for Restore<T> {
    #[inline(always)]
    fn drop(&mut self) {
        CONTEXT.with(|context| self.0(context).set(self.1));
    }
}

/// The part of a computation that ops now belong to.
#[derive(Clone, Copy)]
pub(crate) struct Stage {
    /// The line that they go by in errors and records, in place of their own.
    pub(crate) line: Option<Line>,
    /// The rule whose steps they are. Checkers look at its result, and not at them.
    pub(crate) rule: Option<Differentiated>,
    /// Whether they run where their inputs are, whatever device's scope is open.
    pub(crate) follows_inputs: bool,
}

impl Stage {
    /// The user's own code.
    pub(crate) const FORWARD: Self = Self { line: None, rule: None, follows_inputs: false };

    /// The user's own ops, run again within a backward pass.
    pub(crate) const REPLAY: Self = Self::FORWARD.following_inputs();

    pub(crate) const fn following_inputs(self) -> Self {
        Self { follows_inputs: true, ..self }
    }

    /// The steps of a composed function that was called at `line`, unless they already go by another.
    pub(crate) fn at(line: Line) -> Self {
        let current = Self::current();
        Self { line: current.line.or(Some(line)), ..current }
    }

    /// The rule for a derivative of the op that was called at `line`.
    #[inline]
    pub(crate) fn of_rule(op: &'static Op, pass: Pass, line: Line) -> Self {
        let rule = Differentiated { op, pass, strong_zeros: Modes::current().strong_zeros };
        Self { line: Some(line), rule: Some(rule), follows_inputs: true }
    }

    #[inline(always)]
    pub(crate) fn current() -> Self {
        CONTEXT.with(|context| context.stage.get())
    }

    #[inline(always)]
    pub(crate) fn enter(self) -> Restore<Self> {
        Restore::set(|context| &context.stage, self)
    }
}

/// An op whose derivative is being computed.
#[derive(Clone, Copy)]
pub(crate) struct Differentiated {
    pub(crate) op: &'static Op,
    pub(crate) pass: Pass,
    pub(crate) strong_zeros: bool,
}

impl Differentiated {
    /// The one whose rule is running, or whose traced steps are.
    pub(crate) fn current() -> Option<Self> {
        Stage::current().rule.or(Self::resumed())
    }

    pub(crate) fn resumed() -> Option<Self> {
        CONTEXT.with(|context| context.resumed.get())
    }

    /// Until the result is dropped, ops are blamed as steps of this derivative.
    pub(crate) fn resume(derivative: Option<Self>) -> Restore<Option<Self>> {
        Restore::set(|context| &context.resumed, derivative.or(Self::resumed()))
    }
}

/// Options that change which ops a piece of code runs. So a trace holds only for those that it was made under.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Modes {
    /// Whether a derivative that is exactly zero stays so, whatever slope it meets.
    pub(crate) strong_zeros: bool,
    /// Whether each component of a parallel device keeps its own gradient for what was copied to it, as a process would.
    pub(crate) per_replica: bool,
    /// In mixed precision, the dtype of products.
    pub(crate) autocast: Option<DType>,
    /// Whether random floats have no values, as weights that are about to be loaded need none.
    pub(crate) without_values: bool,
}

impl Modes {
    #[inline]
    pub(crate) fn current() -> Self {
        CONTEXT.with(|context| context.modes.get())
    }

    #[inline]
    pub(crate) fn enter(self) -> Restore<Self> {
        Restore::set(|context| &context.modes, self)
    }

    pub(crate) fn with_strong_zeros(mut self, strong_zeros: bool) -> Self {
        self.strong_zeros = strong_zeros;
        self
    }

    pub(crate) fn with_autocast(self, autocast: Option<DType>) -> Self {
        Self { autocast, ..self }
    }

    /// Enters the modes of a forward pass again, within a derivative's pass, which keeps those that concern derivatives.
    pub(crate) fn resume(self) -> Restore<Self> {
        Self { per_replica: Self::current().per_replica, ..self.with_strong_zeros(Self::current().strong_zeros) }
            .enter()
    }
}

/// Whether the registered kernel at this address is running. It may call its own op, to get the built-in one.
pub(crate) fn is_in_kernel(address: usize) -> bool {
    CONTEXT.with(|context| context.kernel.get() == address)
}

pub(crate) fn enter_kernel(address: usize) -> Restore<usize> {
    Restore::set(|context| &context.kernel, address)
}
