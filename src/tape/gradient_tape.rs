//! The tape as users see it.

use std::cell::RefCell;
use std::fmt;
use std::panic::{Location, RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use super::backward::BackwardPass;
use super::diagnose::{Request, declined};
use super::history::{History, Kind};
use super::slots::Standing;
use super::sources::{Source, Unconnected};
use super::{Sources, Targets};
use crate::eager::context::{Modes, Stage};
use crate::eager::observers::{Audience, Event, Observer, Registration, Role};
use crate::eager::{Input, Op, Paused, Scope, autocast};
use crate::error::{Result, ensure};
use crate::gradients::{GradientRegistry, Level, Partial, Presence};
use crate::state::Variable;
use crate::state::row_sums::RowSums;
use crate::tensor::{Header, Tensor};

/// Records the ops run on this thread, from when it is made until it is consumed or dropped, to differentiate them.
///
/// An op is recorded if one of its float inputs is tracked: [watched](Self::watch), read from a trainable
/// [`Variable`](crate::Variable), or made by a recorded op. A value computed before the tape began, or from untracked
/// tensors alone, is a constant, even if they are watched later.
///
/// Tapes nest. An outer one records an inner one's backward pass, which gives higher derivatives:
///
/// ```
/// use gradtape::prelude::*;
///
/// let x = Tensor::new(3.0);
/// let (outer, inner) = (GradientTape::new(), GradientTape::new());
/// outer.watch(&x);
/// inner.watch(&x);
/// let slope = inner.gradient(&x.pow(3.0), &x)?;
/// let curvature = outer.gradient(&slope, &x)?;
/// assert_eq!((slope.item::<f64>(), curvature.item::<f64>()), (27.0, 18.0));
/// # Ok::<(), gradtape::Error>(())
/// ```
#[must_use = "a tape stops recording when it is dropped"]
pub struct GradientTape(Registration<Recorder>);

// A panic between ops leaves the tape whole, and a gradient function's panic touches only a copy or a consumed tape.
impl UnwindSafe for GradientTape {}
impl RefUnwindSafe for GradientTape {}

pub(super) struct Recorder {
    history: RefCell<History>,
    pub(super) registry: Arc<GradientRegistry>,
    /// `None` leaves it to the modes of each backward pass.
    strong_zeros: Option<bool>,
}

impl Observer for Recorder {
    fn needs_input(&self, op: &'static Op, inputs: &[Input], index: usize) -> bool {
        self.registry.rule(op).is_some_and(|rule| self.history.borrow().would_save(rule, inputs, index))
    }

    fn tracks(&self, tensor: &Header) -> bool {
        self.history.borrow().tracks(tensor)
    }

    fn observe(&self, event: &Event) -> Result<()> {
        self.history.borrow_mut().record(event, self.registry.rule(event.op));
        Ok(())
    }
}

/// How a tape is to record. See [`GradientTape::options`].
#[derive(Clone, Debug)]
#[must_use = "call `start` to make the tape"]
pub struct TapeOptions {
    watch_variables: bool,
    strong_zeros: Option<bool>,
    registry: Arc<GradientRegistry>,
}

impl TapeOptions {
    /// Whether trainable variables are watched as soon as they are read. They are by default.
    pub fn watch_variables(mut self, watch: bool) -> Self {
        self.watch_variables = watch;
        self
    }

    /// Whether a gradient that is exactly zero stays zero, whatever slope it meets. By default it does only within
    /// [`with_strong_zeros`](crate::with_strong_zeros), which says more.
    pub fn strong_zeros(mut self, strong: bool) -> Self {
        self.strong_zeros = Some(strong);
        self
    }

    /// Uses these gradient functions in place of the global ones for the same ops.
    pub fn overriding(mut self, registry: &GradientRegistry) -> Self {
        Arc::make_mut(&mut self.registry).override_with(registry);
        self
    }

    /// Starts recording.
    pub fn start(self) -> GradientTape {
        GradientTape(Registration::new(Role::Tape, |epoch| Recorder {
            history: RefCell::new(History::new(epoch, self.watch_variables)),
            registry: self.registry,
            strong_zeros: self.strong_zeros.or(Modes::current().strong_zeros.then_some(true)),
        }))
    }
}

impl GradientTape {
    /// Starts recording.
    pub fn new() -> Self {
        Self::options().start()
    }

    /// For a tape other than the default: `GradientTape::options().watch_variables(false).start()`.
    pub fn options() -> TapeOptions {
        TapeOptions { watch_variables: true, strong_zeros: None, registry: GradientRegistry::global() }
    }

    /// Tracks tensors or variables from now on. Watching one that is tracked already changes nothing.
    ///
    /// # Panics
    /// If one does not hold floats.
    #[track_caller]
    pub fn watch(&self, sources: impl Sources) {
        for Source { tensor, .. } in Source::list(&sources) {
            assert!(tensor.dtype().is_differentiable(), "cannot watch {}: only floats have gradients", tensor.spec());
            self.history().borrow_mut().watch(&tensor, Location::caller());
            Scope::note_watched(&tensor);
        }
    }

    /// Stops this tape recording until the result is dropped. What is computed meanwhile is a constant to it.
    pub fn pause(&self) -> Paused<'_> {
        self.0.pause()
    }

    /// Forgets all records and watches, frees what they held, and goes on recording.
    pub fn reset(&self) {
        let forgotten = self.history().borrow_mut().take();
        drop(forgotten);
    }

    /// The gradient of `targets` with respect to `sources`. It ends the tape, and frees each record as it passes.
    ///
    /// See [`Targets`] and [`Sources`] for the forms that they take.
    ///
    /// # Errors
    /// - `FailedPrecondition`, saying why, if a source has no path to the targets. [`OrZeros`](crate::OrZeros) and
    ///   [`OrNone`](crate::OrNone) opt out of that.
    /// - `FailedPrecondition` if a gradient would be incomplete, because a source was used before it was watched, or a
    ///   term was computed on another thread.
    /// - `NotFound` if an op on the path has no registered gradient.
    /// - `InvalidArgument` if a seed does not match its target, and any error of a gradient function.
    #[track_caller]
    pub fn gradient<S: Sources>(self, targets: impl Targets, sources: S) -> Result<S::Gradient> {
        self.0.end();
        self.gradient_for(&targets, &sources, false)
    }

    /// Like [`gradient`](Self::gradient), but keeps the tape. Unless paused, the tape records this backward pass too,
    /// so the result can be differentiated again.
    #[track_caller]
    pub fn gradient_retained<S: Sources>(&self, targets: impl Targets, sources: S) -> Result<S::Gradient> {
        self.gradient_for(&targets, &sources, true)
    }

    /// Records nothing more, and keeps what it has.
    pub(crate) fn stop(&self) {
        self.0.end();
    }

    /// Whether every op that a gradient could pass through meets a test.
    pub(crate) fn holds_only(&self, test: fn(&Op) -> bool) -> bool {
        self.history().borrow().records.iter().all(|record| !matches!(record.kind, Kind::Op(op) if !test(op)))
    }

    /// Records an op as if it had just run.
    pub(crate) fn hear(&self, event: &Event) -> Result<()> {
        self.0.observer.observe(event)
    }

    /// A backward pass within control flow. Each source that there is may come with its total so far.
    pub(crate) fn partial_gradients<'a>(
        self,
        seeds: impl Iterator<Item = (&'a Tensor, &'a Partial)>,
        sources: Vec<Option<(Tensor, Option<Tensor>)>>,
    ) -> Result<Vec<Partial>> {
        self.0.end();
        let mut history = self.history().borrow_mut().take();
        let slot_of =
            |tensor: &Tensor| history.slots.find(tensor.header()).filter(|it| it.1 == Standing::Tracked).map(|it| it.0);
        let slots: Vec<_> = sources.iter().map(|source| slot_of(&source.as_ref()?.0)).collect();
        let (slot_count, registry) = (history.slots.len(), &*self.0.observer.registry);
        let mut pass = BackwardPass::new(&mut history.records, slot_count, slots.iter().flatten().copied(), registry);
        for (source, slot) in sources.into_iter().zip(&slots) {
            if let Some(((source, total), slot)) = source.zip(*slot) {
                pass.add_partial(slot, source.spec(), Partial::ABSENT.plus(total));
            }
        }
        for (target, seed) in seeds {
            if let Some(slot) = slot_of(target).filter(|&slot| pass.total(slot).leads_to_source) {
                pass.add_partial(pass.total(slot).forwarded_to.unwrap_or(slot), target.spec(), seed.clone());
            }
        }
        pass.run(&mut history.records)?;
        Ok(slots.into_iter().map(|slot| slot.map_or(Partial::ABSENT, |slot| pass.partial(slot))).collect())
    }

    pub(super) fn history(&self) -> &RefCell<History> {
        &self.0.observer.history
    }

    #[track_caller]
    fn gradient_for<S: Sources>(&self, targets: &impl Targets, sources: &S, retain: bool) -> Result<S::Gradient> {
        Ok(sources.gradient(&mut self.differentiate(&targets.list(), &Source::list(sources), retain)?.into_iter()))
    }

    #[track_caller]
    fn differentiate(
        &self,
        targets: &[(&Tensor, Option<&Tensor>)],
        sources: &[Source],
        retain: bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let (registry, _in_place) = (&*self.0.observer.registry, Stage::current().following_inputs().enter());
        let _as_recorded = autocast::suspend();
        let mut history = self.history().borrow_mut();
        let (mut target_slots, mut seeds) = (Vec::new(), Vec::new());
        for (index, &(target, seed)) in targets.iter().enumerate() {
            ensure!(
                seed.is_some() || target.dtype().is_real(),
                "target {index} is {}, but a loss must be real: take `real` or `abs`, or give it a seed",
                target.spec()
            );
            let seed = seed.cloned().unwrap_or_else(|| Tensor::repeated(1.0, target.spec()));
            ensure!(
                seed.spec() == target.spec(),
                "target {index} is {}, but its seed is {}",
                target.spec(),
                seed.spec()
            );
            if let Some((slot, _)) = history.meet(target, Location::caller()) {
                target_slots.push(slot);
                seeds.push((seed, target));
            }
        }
        let tracked_slot = |source: &Source| match history.slots.find(source.tensor.header())? {
            (slot, Standing::Tracked) => Some(slot),
            _ => None,
        };
        let source_slots: Vec<_> = sources.iter().map(tracked_slot).collect();
        let slot_count = history.slots.len();
        let reached = Request {
            records: &history.records,
            slot_count,
            registry,
            forgotten_cut: history.forgotten_cut,
            targets: &target_slots,
            sources,
            source_slots: &source_slots,
        }
        .check()?;

        // The pass works on records of its own, since a tape that is kept goes on recording meanwhile.
        let mut records = match retain {
            true => history.records.iter().filter(|record| record.is_on_the_way(&reached)).cloned().collect(),
            false => std::mem::take(&mut history.records),
        };
        drop(history);
        let _modes = self.0.observer.strong_zeros.map(|strong| Modes::current().with_strong_zeros(strong).enter());
        let mut pass = BackwardPass::new(&mut records, slot_count, source_slots.iter().flatten().copied(), registry);
        for (source, slot) in sources.iter().zip(&source_slots) {
            if let Some(slot) = slot.filter(|_| adds_up_by_rows(&source.tensor)) {
                pass.totals[slot as usize].value = Some(RowSums::zeros(source.tensor.spec()));
            }
        }
        for (slot, (seed, target)) in target_slots.into_iter().zip(seeds) {
            pass.seed(slot, seed.placed_like(target))?;
        }
        pass.run(&mut records)?;
        pass.round();

        let mut gradients = Vec::with_capacity(sources.len());
        for (index, (source, slot)) in sources.iter().zip(source_slots).enumerate() {
            let total = slot.map(|slot| pass.total(slot)).filter(|total| total.connected);
            let gradient = match (total.map(|total| total.value.clone()), source.unconnected) {
                (Some(Some(gradient)), _) => Some(gradient.placed_like(&source.tensor)),
                (Some(None), _) | (None, Unconnected::Zeros) => Some(source.tensor.zeros_like()),
                (None, Unconnected::None) => None,
                (None, Unconnected::Error) => return Err(declined(source, index, pass.declined)),
            };
            gradients.push(match slot.and_then(|slot| pass.presences.get(&slot)).map(Presence::whole) {
                Some(Presence::Flagged(flag)) if source.unconnected == Unconnected::None => {
                    gradient.map(|gradient| gradient.present_if(&flag.reaches(Level::Zero)))
                }
                _ => gradient,
            });
        }
        Ok(gradients)
    }
}

/// Whether a source is a lazy table in main memory, and its gradient is neither traced nor differentiated again.
fn adds_up_by_rows(source: &Tensor) -> bool {
    let is_lazy = source.is_opaque() && Variable::from_handle(source).is_some_and(|it| it.has_lazy_rows());
    let is_recorded = || Audience::current().iter().flat_map(Audience::listening).any(|it| it.role != Role::Checker);
    is_lazy && source.dtype().is_float() && source.opaque_contents().is_none() && !Scope::is_active() && !is_recorded()
}

impl Default for GradientTape {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for GradientTape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GradientTape").field("records", &self.history().borrow().records.len()).finish()
    }
}
