//! The forward accumulator as users see it, and how it follows each op.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashSet;
use smallvec::SmallVec;

use super::rules::MovingOp;
use super::sums;
use super::table::{Table, Tangent, Use, Value};
use super::{Tangents, pair_with_tangents};
use crate::eager::context::{Modes, Stage};
use crate::eager::observers::{self, Audience, Derivative, Event, Observer, Pass, Registration, Role};
use crate::eager::{Input, Op, Paused};
use crate::error::{Error, OrPanic, Result, ensure, error};
use crate::gradients::{GradientRegistry, Level, Presence, Rule};
use crate::state::variable::READ_VARIABLE;
use crate::tape::Sources;
use crate::tape::sources::{Source, Unconnected};
use crate::tape::strong_zeros::Mending;
use crate::tensor::{Header, Tensor, TensorId, thread_number};

/// Computes Jacobian-vector products as the ops on this thread run, from when it is made until it is dropped.
///
/// It keeps one tangent for each tensor that is still alive, and no record of ops, so its memory does not grow with
/// their number. It nests with tapes in either order. Of two accumulators, the older differentiates the newer:
///
/// ```
/// use gradtape::prelude::*;
///
/// let (x, one) = (Tensor::new(2.0), Tensor::new(1.0));
/// let (outer, inner) = (ForwardAccumulator::new(), ForwardAccumulator::new());
/// outer.watch(&x, &one);
/// inner.watch(&x, &one);
/// let slope = inner.jvp(&x.pow(3.0))?;
/// assert_eq!((slope.item::<f64>(), outer.jvp(&slope)?.item::<f64>()), (12.0, 12.0));
/// # Ok::<(), gradtape::Error>(())
/// ```
#[must_use = "an accumulator stops when it is dropped"]
pub struct ForwardAccumulator(pub(super) Registration<Accumulator>);

// A rule that panics takes its op's outputs with it, so no tensor is left with half a tangent.
impl UnwindSafe for ForwardAccumulator {}
impl RefUnwindSafe for ForwardAccumulator {}

type InputTangents = SmallVec<[Option<Tensor>; 4]>;

pub(super) struct Accumulator {
    pub(super) table: RefCell<Table>,
    /// For the tensors whose tangents may be absent, wholly or in some rows.
    pub(super) flags: RefCell<hashbrown::HashMap<TensorId, Presence>>,
    /// The tangents that the user gave. Unlike computed ones, they depend on nothing in secret.
    given: RefCell<HashSet<TensorId>>,
    steps: Cell<u64>,
    pub(super) epoch: u64,
    strong_zeros: bool,
    registry: Arc<GradientRegistry>,
}

impl ForwardAccumulator {
    /// Starts, with nothing watched. Unlike a tape, it does not watch trainable variables by itself.
    ///
    /// Made within [`with_strong_zeros`](crate::with_strong_zeros), it has them for as long as it lives.
    pub fn new() -> Self {
        Self(Registration::new(Role::Accumulator, |epoch| Accumulator {
            table: RefCell::default(),
            flags: RefCell::default(),
            given: RefCell::default(),
            steps: Cell::new(0),
            epoch,
            strong_zeros: Modes::current().strong_zeros,
            registry: GradientRegistry::global(),
        }))
    }

    /// Gives tensors, variables or modules the direction in which they move. If one has a tangent already, the two add.
    ///
    /// # Panics
    /// - Unless each source holds floats, and has one tangent of its own shape and dtype.
    /// - If a source has been used with another tangent. A second direction needs a second accumulator.
    #[track_caller]
    pub fn watch(&self, sources: impl Sources, tangents: impl Tangents) {
        let sources = Source::list(&sources);
        for (index, tangent) in pair_with_tangents(&sources, &tangents).or_panic().into_iter().enumerate() {
            let _own_work = self.pause();
            crate::eager::Scope::note_watched(&sources[index].tensor);
            self.0.observer.watch(&sources[index], index, tangent).or_panic();
        }
    }

    /// Stops this accumulator until the result is dropped. What is computed meanwhile is a constant to it.
    pub fn pause(&self) -> Paused<'_> {
        self.0.pause()
    }

    /// The tangent of `outputs`, which take the forms of a tape's [`Sources`].
    ///
    /// # Errors
    /// - `FailedPrecondition`, saying why, if an output has no path from what is watched. [`OrZeros`](crate::OrZeros)
    ///   and [`OrNone`](crate::OrNone) opt out of that.
    /// - `FailedPrecondition` if a tangent would be incomplete: something was used before it was watched, computed on
    ///   another thread, or is itself a tangent from this accumulator or an older one.
    /// - `NotFound` if an op on the path has no registered gradient, and any error of a gradient function.
    pub fn jvp<S: Sources>(&self, outputs: S) -> Result<S::Gradient> {
        let listed = Source::list(&outputs);
        let tangents: Result<Vec<_>> = listed.iter().map(|output| self.0.observer.tangent_of(output)).collect();
        Ok(outputs.gradient(&mut tangents?.into_iter()))
    }
}

impl Default for ForwardAccumulator {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ForwardAccumulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ForwardAccumulator").finish_non_exhaustive()
    }
}

impl Accumulator {
    fn watch(&self, source: &Source, index: usize, tangent: &Tensor) -> Result<()> {
        let (tensor, label) = (&source.tensor, source.label(index));
        ensure!(tensor.dtype().is_differentiable(), "cannot watch {label}: only floats have tangents");
        tensor.header().watched_epoch.fetch_max(self.epoch, Relaxed);
        self.given.borrow_mut().insert(tangent.id());

        let known = self.table.borrow().get(tensor).map(|it| (it.tangent.clone(), it.first_use, it.step));
        let (before, first_use, step) = known.unwrap_or((Tangent::Constant, None, 0));
        if let Some(Use { op, line, step: used_at }) = first_use {
            let was_watched = step == 0 && matches!(before, Tangent::Value(_));
            ensure!(!was_watched, "{label} has been used with another tangent, at {line}: start a new accumulator");
            let why = error!(
                FailedPrecondition,
                "the tangent may be incomplete: {op:?}, at {line}, took {label} while it was not watched. \
                 Call `watch` earlier, before its first use"
            );
            self.table.borrow_mut().spoil_since(used_at, why);
        }
        let total = match before {
            Tangent::Value(before) => Tangent::Value(Value::new(before.tensor + tangent)),
            unknown @ Tangent::Unknown(_) => unknown,
            _ => Tangent::Value(Value::new(tangent.clone())),
        };
        self.table.borrow_mut().set(tensor, total, step);
        self.flags.borrow_mut().remove(&tensor.id());
        Ok(())
    }

    fn tangent_of(&self, output: &Source) -> Result<Option<Tensor>> {
        let tensor = &output.tensor;
        let known = self.table.borrow().get(tensor).map(|entry| (entry.tangent.clone(), entry.epoch));
        let why = match known {
            Some((Tangent::Value(Value { tensor: tangent, .. }), epoch)) => {
                self.disown(&tangent, epoch);
                let presence = self.flags.borrow().get(&tensor.id()).map(|it| it.whole().clone());
                return Ok(Some(match presence {
                    Some(Presence::Flagged(flag)) if output.unconnected == Unconnected::None => {
                        tangent.present_if(&flag.reaches(Level::Zero))
                    }
                    _ => tangent,
                }));
            }
            Some((Tangent::Zero, _)) => return Ok(Some(tensor.zeros_like())),
            Some((Tangent::Unknown(error), _)) => return Err((*error).clone()),
            _ if self.is_foreign(tensor.header()) => return Err(computed_elsewhere(tensor, "is asked about")),
            Some((Tangent::PastCut(op, line), _)) => {
                let reason = self.registry.reason_for_none(op).unwrap_or("no derivative passes through it");
                format!("its path from what is watched is cut by {op:?}, at {line} ({reason})")
            }
            _ => "it depends on nothing that was watched; `watch` must come before use".to_owned(),
        };
        match output.unconnected {
            Unconnected::Zeros => Ok(Some(tensor.zeros_like())),
            Unconnected::None => Ok(None),
            Unconnected::Error => Err(error!(
                FailedPrecondition,
                "no tangent for {}: {why}. If that is intended, wrap it in `OrZeros` or `OrNone`",
                tensor.spec()
            )),
        }
    }

    /// This accumulator and the newer ones did not see how a tangent was computed, so must not take it for a constant.
    fn disown(&self, tangent: &Tensor, computed_in_epoch: u64) {
        if self.given.borrow().contains(&tangent.id()) {
            return;
        }
        let why = "the tangent would be incomplete: it depends on a result of `jvp`, which only an older accumulator \
                   can differentiate. Make the outer accumulator first, or use `stop_gradient` if a constant is meant";
        for entry in Audience::current().iter().flat_map(Audience::all) {
            if let Some(blind) = (&entry.observer as &dyn Any).downcast_ref::<Self>()
                && (self.epoch..=computed_in_epoch).contains(&blind.epoch)
                && blind.table.borrow().get(tangent).is_none()
            {
                let why = Tangent::Unknown(Rc::new(error!(FailedPrecondition, "{why}")));
                blind.table.borrow_mut().set(tangent, why, 0);
            }
        }
    }

    pub(super) fn is_foreign(&self, tensor: &Header) -> bool {
        tensor.inherited_epoch >= self.epoch && tensor.thread != thread_number()
    }

    /// The tangents of an op's inputs, and what its outputs get if none has a value or one is unknown.
    fn gather(&self, event: &Event) -> (InputTangents, Tangent) {
        let (table, mut inherited) = (self.table.borrow(), Tangent::Constant);
        let rank = |tangent: &Tangent| match tangent {
            Tangent::Value(_) | Tangent::Constant | Tangent::ReadOf(_) => 0,
            Tangent::PastCut(..) => 1,
            Tangent::Zero => 2,
            Tangent::Unknown(_) => 3,
        };
        let values = event.inputs.iter().map(|input| {
            match table.get(input).map(|entry| &entry.tangent) {
                Some(Tangent::Value(value)) => return Some(value.tensor.clone()),
                Some(other) if rank(other) > rank(&inherited) => inherited = other.clone(),
                None | Some(Tangent::Constant) if self.is_foreign(input.header()) => {
                    let joins = format!("joins at {}", event.line);
                    inherited = Tangent::Unknown(Rc::new(computed_elsewhere(input, &joins)));
                }
                _ => {}
            }
            None
        });
        (values.collect(), inherited)
    }

    /// Runs the op's rule. Tapes and older accumulators hear of that, and so can differentiate the result.
    pub(super) fn push_forward(&self, event: &Event, mut tangents: InputTangents) -> Result<Vec<Option<Value>>> {
        let (&Event { op, attrs, line, .. }, guards) = (event, Audience::with_guards());
        let results = {
            let _newer = observers::hide(|other| other.role == Role::Accumulator && other.epoch > self.epoch);
            let _modes = self.strong_zeros.then(|| Modes::current().with_strong_zeros(true).enter());
            let _differentiating = Stage::of_rule(op, Pass::Tangent, line).enter();
            let rule = |event: &Event, tangents: &[Option<Tensor>]| {
                let mending = Mending::if_strong();
                mending.iter().for_each(|mending| mending.follow(tangents.iter().flatten()));
                MovingOp { event, tangents, registry: &self.registry }.output_tangents()
            };
            if guards.is_none() && sums::updates_in_place(op) {
                vec![Some(sums::updated(&self.table, event, &mut tangents)?)]
            } else if sums::works_in_f32(&self.table, event) {
                sums::in_f32(&self.table, event, &tangents, &rule)?
            } else {
                rule(event, &tangents)?.into_iter().map(|tangent| tangent.map(Value::new)).collect()
            }
        };
        if let Some(audience) = guards {
            let inputs = event.inputs.iter().enumerate().map(|(i, x)| ("input", i, &**x));
            let given = tangents.iter().enumerate().filter_map(|(i, t)| Some(("tangent of input", i, t.as_ref()?)));
            let operands = &inputs.chain(given).collect::<Vec<_>>();
            for (index, result) in results.iter().enumerate().filter_map(|(i, t)| Some((i, &t.as_ref()?.tensor))) {
                let step = Derivative { op, attrs, line, pass: Pass::Tangent, index, result, operands };
                audience.checkers().for_each(|checker| checker.observe_derivative(&step));
            }
        }
        Ok(results)
    }
}

impl Observer for Accumulator {
    fn needs_input(&self, op: &'static Op, inputs: &[Input], index: usize) -> bool {
        if index == 0 && sums::updates_in_place(op) && Audience::with_guards().is_none() {
            return false;
        }
        let table = self.table.borrow();
        inputs.iter().any(|x| table.get(x).is_some_and(|entry| matches!(entry.tangent, Tangent::Value(_))))
    }

    fn tracks(&self, tensor: &Header) -> bool {
        self.table.borrow().has_tangent(tensor.id) || self.is_foreign(tensor)
    }

    fn observe(&self, event: &Event) -> Result<()> {
        let Event { op, inputs, outputs, line, .. } = *event;
        let (tangents, mut inherited) = self.gather(event);
        let any_value = tangents.iter().any(Option::is_some);
        let is_connected = any_value || matches!(inherited, Tangent::Zero | Tangent::Unknown(_));
        let step = self.steps.get() + 1;
        self.steps.set(step);

        let mut results = Vec::new();
        if !is_connected {
            match inherited {
                _ if *op == READ_VARIABLE => inherited = Tangent::ReadOf(inputs[0].as_ref().clone()),
                Tangent::PastCut(..) => {}
                _ => return Ok(()),
            }
        } else if matches!(self.registry.rule(op), Some(Rule::Cut(_)))
            || !outputs.iter().any(|y| y.dtype().is_differentiable())
        {
            inherited = Tangent::PastCut(op, line);
        } else if self.follow_with_flags(event, step) {
            return Ok(());
        } else {
            for input in inputs.iter().filter(|x| x.dtype().is_differentiable()) {
                self.table.borrow_mut().note_use(input, Use { op, line, step });
            }
            if any_value && !matches!(inherited, Tangent::Unknown(_)) {
                (results, inherited) = match self.push_forward(event, tangents) {
                    Ok(results) if results.is_empty() => (results, Tangent::PastCut(op, line)),
                    Ok(results) => (results, Tangent::Zero),
                    Err(error) => (Vec::new(), Tangent::Unknown(Rc::new(error))),
                };
            }
        }

        let (mut table, mut results) = (self.table.borrow_mut(), results.into_iter());
        table.sweep_if_due();
        for output in outputs {
            let tangent = match results.next().flatten() {
                _ if is_connected && !output.dtype().is_differentiable() => Tangent::PastCut(op, line),
                Some(value) => Tangent::Value(value),
                None => inherited.clone(),
            };
            table.set(output, tangent, step);
        }
        Ok(())
    }
}

pub(super) fn computed_elsewhere(term: &Tensor, place: &str) -> Error {
    error!(
        FailedPrecondition,
        "a term ({}) that {place} was computed on another thread from a watched tensor or a trainable variable. \
         Those ops were not seen, so the tangent would be incomplete. Use `par_map`, or an accumulator on each thread; \
         if the term is meant as a constant, use `no_grad` or `stop_gradient`",
        term.spec()
    )
}
