//! Gradient checkpointing. The ops of a closure are listed in place of being recorded, and the list is run again when
//! the backward pass needs their values.

use std::cell::RefCell;
use std::panic::Location;
use std::sync::Arc;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::{GradientTape, OrNone, Seeded};
use crate::eager::backend::{Backend, owner};
use crate::eager::context::{Modes, Stage};
use crate::eager::observers::{self, Event, Hidden, Observer, Registration, Role};
use crate::eager::{Attrs, Effect, Input, Line, Op, Scope, execute};
use crate::error::Result;
use crate::gradients::own::{OwnGradient, RECOMPUTE};
use crate::gradients::{Backward, Contribution};
use crate::tensor::{Header, Tensor, TensorId};

/// Up to this many values, those that the closure has dropped are freed after each op.
const FEW_VALUES: usize = 32;

/// Runs `body` without letting tapes keep its intermediate values. The backward pass computes them again.
///
/// Gradients of every order are the same as without it, for all the tensors and variables that `body` captures. It is
/// the ops that run again and not the closure, so they see the same random draws and variable values, and no assignment
/// or other effect is repeated.
///
/// ```
/// use gradtape::prelude::*;
///
/// let (tape, w) = (GradientTape::new(), Variable::new(Tensor::new(0.5)));
/// let mut x = Tensor::new([1.0, 2.0]);
/// for _ in 0..4 {
///     x = recompute(|| (0..8).fold(x, |x, _| (x * &w).sin()));
/// }
/// assert_eq!(tape.records().iter().filter(|record| record.op.name() == "Recompute").count(), 4);
/// let gradient = tape.gradient(&x, &w)?;
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// `body` is `Send` only so that it cannot reach the tapes that it is hidden from.
#[track_caller]
pub fn recompute<R>(body: impl FnOnce() -> R + Send) -> R {
    let _region = Region::enter(Location::caller());
    body()
}

/// Stands in for this thread's tapes until it is dropped.
struct Region(Registration<Lister>);

impl Region {
    fn enter(line: Line) -> Option<Self> {
        let tapes = observers::hide(|observer| observer.role == Role::Tape && !Scope::is_tracing());
        let any_tape = tapes.entries().len() > 0;
        any_tape.then(|| Self(Registration::new(Role::Tape, |_| Lister { tapes, line, listing: RefCell::default() })))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.0.observer.hand_over();
    }
}

struct Lister {
    tapes: Hidden,
    line: Line,
    listing: RefCell<Listing>,
}

/// The ops since the tapes were last told anything. Values are numbered as they are met.
#[derive(Default)]
struct Listing {
    steps: Vec<ListedOp>,
    numbers: HashMap<TensorId, usize>,
    /// Values that no step makes.
    inputs: Vec<(usize, Tensor)>,
    /// Values that steps made, until it is seen that nothing else holds them.
    made: Vec<(usize, Tensor)>,
    next_sweep: usize,
}

struct ListedOp {
    op: &'static Op,
    attrs: Attrs,
    line: Line,
    inputs: SmallVec<[usize; 3]>,
    /// The device that it ran on, for an op that has no input to follow.
    device: Option<Arc<dyn Backend>>,
    outputs: std::ops::Range<usize>,
}

impl Observer for Lister {
    fn tracks(&self, tensor: &Header) -> bool {
        (tensor.inherited_epoch > 0 && self.listing.borrow().has_made(tensor.id))
            || self.tapes.entries().any(|tape| tape.observer.tracks(tensor))
    }

    fn observe(&self, event: &Event) -> Result<()> {
        let Event { op, inputs, outputs, .. } = *event;
        if outputs.is_empty() {
            return Ok(());
        }
        let takes_own_value = || inputs.iter().any(|input| self.listing.borrow().has_made(input.id()));
        // The tapes must see for themselves that a tensor from outside is meant as a constant.
        let cuts_off_input = op.makes_constants() && !takes_own_value();
        if !cuts_off_input && matches!(op.effect(), Effect::None | Effect::Checks) {
            self.listing.borrow_mut().add(event);
            return Ok(());
        }
        // What may not run twice is recorded as usual, and its results are inputs of the steps that follow.
        if takes_own_value() {
            self.hand_over();
        }
        self.tapes.entries().try_for_each(|tape| tape.observer.observe(event))
    }
}

impl Lister {
    /// Tells the tapes of one op, whose outputs are all the values that the program still holds.
    fn hand_over(&self) {
        let Listing { mut steps, numbers, mut inputs, mut made, .. } = self.listing.take();
        made.retain(|(_, value)| value.clone_count() > 1);
        let (output_numbers, outputs): (Vec<_>, Vec<_>) = made.into_iter().unzip();
        let (needed, uses) = plan(&steps, numbers.len(), output_numbers.iter().copied());
        let mut needed = needed.into_iter();
        steps.retain(|_| needed.next() == Some(true));
        inputs.retain(|&(number, _)| uses[number] > 0);
        let (input_numbers, inputs): (_, Vec<_>) = inputs.into_iter().map(|(n, x)| (n, Input::Owned(x))).unzip();

        let output_ids = outputs.iter().map(Tensor::id).collect();
        let program = Program {
            steps,
            inputs: input_numbers,
            outputs: output_numbers,
            output_ids,
            uses,
            // The conversions are among the steps.
            modes: Modes::current().with_autocast(None),
        };
        let attrs = &<dyn OwnGradient>::attrs(program);
        let event = Event { op: &RECOMPUTE, inputs: &inputs, attrs, outputs: &outputs, line: self.line };
        self.tapes.entries().for_each(|tape| tape.observer.observe(&event).expect("recording does not fail"));
    }
}

impl Listing {
    fn has_made(&self, tensor: TensorId) -> bool {
        let is_made = |number: &usize| self.made.binary_search_by_key(number, |value| value.0).is_ok();
        self.numbers.get(&tensor).is_some_and(is_made)
    }

    fn add(&mut self, event: &Event) {
        if self.made.len() < FEW_VALUES || self.made.len() >= self.next_sweep {
            self.made.retain(|(_, value)| value.clone_count() > 1);
            self.next_sweep = 2 * self.made.len();
        }
        let mut number = |tensor: &Tensor, new: &mut Vec<_>| {
            let next = self.numbers.len();
            *self.numbers.entry(tensor.id()).or_insert_with(|| {
                new.push((next, tensor.clone()));
                next
            })
        };
        let inputs = event.inputs.iter().map(|input| number(input, &mut self.inputs)).collect();
        let last = event.outputs.iter().fold(0, |_, output| number(output, &mut self.made));
        let outputs = last + 1 - event.outputs.len()..last + 1;
        let device = event.inputs.is_empty().then(|| owner(&event.outputs[0])).flatten();
        self.steps.push(ListedOp {
            op: event.op,
            attrs: event.attrs.clone(),
            line: event.line,
            inputs,
            device,
            outputs,
        });
    }
}

/// Which steps some values need, and how often each value is then used, counting once for being wanted.
fn plan(steps: &[ListedOp], values: usize, wanted: impl Iterator<Item = usize>) -> (Vec<bool>, Vec<u32>) {
    let (mut needed, mut uses) = (vec![false; steps.len()], vec![0; values]);
    wanted.for_each(|number| uses[number] += 1);
    for (step, needed) in steps.iter().zip(&mut needed).rev() {
        *needed = step.outputs.clone().any(|number| uses[number] > 0);
        step.inputs.iter().for_each(|&number| uses[number] += u32::from(*needed));
    }
    (needed, uses)
}

struct Program {
    steps: Vec<ListedOp>,
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    output_ids: Vec<TensorId>,
    /// By value, when every output is wanted.
    uses: Vec<u32>,
    modes: Modes,
}

impl Program {
    /// Computes these values, and drops each other one after its last use.
    fn run(&self, inputs: Vec<Tensor>, wanted: &[usize]) -> Result<Vec<Tensor>> {
        let (needed, mut uses) = plan(&self.steps, self.uses.len(), wanted.iter().copied());
        let mut values = vec![None; uses.len()];
        self.inputs.iter().zip(inputs).for_each(|(&number, input)| values[number] = Some(input));
        let mut take = |values: &mut [Option<Tensor>], number: usize| {
            uses[number] -= 1;
            let value = if uses[number] == 0 { values[number].take() } else { values[number].clone() };
            value.expect("a value is made before it is used")
        };
        for (step, _) in self.steps.iter().zip(needed).filter(|(_, needed)| *needed) {
            let inputs = step.inputs.iter().map(|&number| take(&mut values, number));
            let outputs = match <dyn OwnGradient>::find::<Program>(&step.attrs) {
                Some(inner) => {
                    let (inputs, _region) = (inputs.collect(), Region::enter(step.line));
                    inner.run(inputs, &inner.outputs)?
                }
                None => {
                    let mut inputs: SmallVec<[_; 3]> = inputs.map(Input::Owned).collect();
                    let device = step.device.clone().filter(|_| !Scope::is_tracing());
                    let _there = device.map(|device| (Scope::enter(Some(device)), Stage::FORWARD.enter()));
                    execute(step.op, &mut inputs, &step.attrs, step.line)?
                }
            };
            step.outputs.clone().zip(outputs).for_each(|(number, output)| values[number] = Some(output));
        }
        Ok(wanted.iter().map(|&number| take(&mut values, number)).collect())
    }
}

impl OwnGradient for Program {
    fn contributions(&self, b: &mut Backward) -> Result<Vec<Contribution>> {
        // These are the user's own ops, to be checked and blamed at their own lines.
        let _plain = (Stage::REPLAY.enter(), self.modes.resume());
        let inputs: Vec<_> = (0..b.input_count()).map(|index| b.input(index).clone()).collect();
        let sources: Vec<_> = (0..inputs.len()).filter(|&index| b.wants(index)).map(|index| b.input(index)).collect();
        let seeded = self.outputs.iter().enumerate().filter_map(|(i, &number)| Some((number, b.try_upstream(i)?)));
        let (wanted, seeds): (Vec<_>, Vec<_>) = seeded.unzip();

        let tape = GradientTape::options().watch_variables(false).overriding(b.registry()).start();
        tape.watch(&sources);
        let outputs = self.run(inputs, &wanted)?;
        let targets: Vec<_> = outputs.iter().zip(seeds).map(|(output, seed)| Seeded(output, seed)).collect();
        let mut gradients = tape.gradient(targets, OrNone(&sources))?.into_iter();
        Ok((0..b.input_count()).map(|index| b.if_wanted(index, || gradients.next().flatten()).into()).collect())
    }

    fn concealed(&self, is_source: &dyn Fn(TensorId) -> bool, reached: &[bool]) -> Option<TensorId> {
        if !self.output_ids.iter().any(|&id| is_source(id)) {
            return None;
        }
        let wanted = self.outputs.iter().zip(reached).filter(|it| *it.1).map(|it| *it.0);
        let (_, uses) = plan(&self.steps, self.uses.len(), wanted);
        let is_used = |&index: &usize| uses[self.outputs[index]] > u32::from(reached[index]);
        let within = |step: &ListedOp| {
            let reached: Vec<_> = step.outputs.clone().map(|number| uses[number] > 0).collect();
            <dyn OwnGradient>::of(&step.attrs)?.concealed(is_source, &reached)
        };
        let mut used = (0..self.outputs.len()).filter(is_used).map(|index| self.output_ids[index]);
        used.find(|&id| is_source(id)).or_else(|| self.steps.iter().find_map(within))
    }
}
