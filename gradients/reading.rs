//! Rules that read values.
//!
//! Higher orders and forward mode differentiate the ops of a rule. A value that it reads as a Rust number is a constant
//! to them, which is right if the value only picks a branch or ends a loop, and wrong if it is computed with. The two
//! are told apart by experiment: at a point nearby, the rule must give what its ops here would give there.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::own::{CUSTOM_GRADIENT, OwnGradient};
use super::shadow::{self, Outcome};
use super::{Backward, Contribution};
use crate::eager::backend::values;
use crate::eager::context::{Modes, Stage};
use crate::eager::observers::{self, Audience, Role};
use crate::eager::{Input, Op, run_all};
use crate::error::{Result, error};
use crate::tensor::{Tensor, read_count};

/// Notices whether a rule reads values.
pub(crate) struct Reads(u64);

impl Reads {
    pub(crate) fn start() -> Self {
        Self(read_count())
    }

    /// Whether it has, under a tape or an accumulator.
    pub(crate) fn may_matter(&self) -> bool {
        read_count() != self.0 && is_observed()
    }
}

fn is_observed() -> bool {
    Audience::current().iter().flat_map(Audience::listening).any(|entry| entry.role != Role::Checker)
}

/// Gives the tensor to use in place of one that a rule was given.
type Other<'a> = &'a dyn Fn(&Tensor) -> Tensor;
type Rule = Arc<dyn Fn(Other) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

/// One call of a rule, kept so that it can be made again.
#[derive(Clone)]
pub(crate) struct Rerun {
    op: &'static Op,
    rule: Rule,
    /// The distinct floats that it was given: the vectors in which it is linear, and then saved values.
    operands: Vec<Tensor>,
    vector_count: usize,
    stage: Stage,
    modes: Modes,
}

impl Rerun {
    pub(crate) fn new(
        op: &'static Op,
        mut operands: Vec<Tensor>,
        saved: Vec<Tensor>,
        rule: impl Fn(Other) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
    ) -> Self {
        let mut seen = HashSet::new();
        operands.retain(|x| seen.insert(x.id()));
        let vector_count = operands.len();
        operands.extend(saved.into_iter().filter(|x| x.dtype().is_differentiable() && seen.insert(x.id())));
        Self { op, rule: Arc::new(rule), operands, vector_count, stage: Stage::current(), modes: Modes::current() }
    }

    /// Passes the rule's results through an op that makes the experiment when they are differentiated. So a first
    /// derivative never pays for it.
    pub(crate) fn protect(&self, results: &mut [Option<Tensor>]) -> Result<()> {
        self.protect_against(&self.operands, results)
    }

    /// `operands` has a tensor in the place of each of its own, on which the results are to depend.
    fn protect_against(&self, operands: &[Tensor], results: &mut [Option<Tensor>]) -> Result<()> {
        let count = results.iter().flatten().count();
        if count == 0 || operands.iter().any(|x| values(x).is_none()) {
            return Ok(());
        }
        // Forward mode would ask at once, and must not be shown a dependence that is not there.
        let is_forward = Audience::current().iter().flat_map(Audience::all).any(|it| it.role == Role::Accumulator);
        if is_forward && self.check(&vec![true; operands.len()]).is_ok() {
            return Ok(());
        }
        let inputs = results.iter().flatten().chain(operands).map(Input::from).collect();
        let checked = run_all(&CUSTOM_GRADIENT, inputs, <dyn OwnGradient>::attrs(self.clone()).with("outputs", count))?;
        results.iter_mut().flatten().zip(checked).for_each(|(result, checked)| *result = checked);
        Ok(())
    }

    /// Fails unless the rule's ops give its derivatives by the operands that are `wanted`.
    fn check(&self, wanted: &[bool]) -> Result<()> {
        let _context = (self.stage.enter(), self.modes.enter());
        for (are_vectors, what) in [(true, "the upstream gradient or tangent"), (false, "an input or output")] {
            let moves = |at: usize| wanted[at] && (at < self.vector_count) == are_vectors;
            // A branch may lie to one side of this point, so it is enough to agree in one direction.
            if (0..wanted.len()).any(moves) && !DIRECTIONS.iter().any(|direction| self.agrees(&moves, direction)) {
                let place = self.stage.line.map(|line| format!(", at {line},")).unwrap_or_default();
                return Err(error!(
                    FailedPrecondition,
                    "the rule of {:?}{place} does not compute its result from {what} by ops alone: it uses a value \
                     that it read as a Rust number. So it cannot be differentiated or transposed. Keep that value in \
                     a tensor, or wrap that work in a `custom_gradient` of its own",
                    self.op
                ));
            }
        }
        Ok(())
    }

    fn agrees(&self, moves: &dyn Fn(usize) -> bool, direction: &Direction) -> bool {
        let positions: HashMap<_, _> = self.operands.iter().map(Tensor::id).zip(0..).collect();
        let at =
            |point: &[Tensor]| (self.rule)(&|x| positions.get(&x.id()).map_or(x, |&at: &usize| &point[at]).clone());
        let moved = self.operands.iter().enumerate().map(|(index, x)| match moves(index) {
            true => direction.moved(x, index, index < self.vector_count),
            false => Ok(x.clone()),
        });
        let outcome = moved.collect::<Result<Vec<_>>>().and_then(|moved| shadow::compare(&at, &self.operands, &moved));
        outcome.is_ok_and(|outcome| (0..outcome.at_start.len()).all(|index| is_explained(&outcome, index)))
    }
}

impl OwnGradient for Rerun {
    fn contributions(&self, b: &mut Backward) -> Result<Vec<Contribution>> {
        let results = b.output_count();
        self.check(&(results..b.input_count()).map(|index| b.wants(index)).collect::<Vec<_>>())?;
        let mut passed: Vec<_> = (0..results).map(|index| b.try_upstream(index).cloned()).collect();
        if is_observed() {
            // The transpose of the rule hides the same dependence on the saved values, and none on the vectors.
            let operand =
                |at| if at < self.vector_count { b.input(results + at).alias() } else { b.input(results + at).clone() };
            self.protect_against(&(0..self.operands.len()).map(operand).collect::<Vec<_>>(), &mut passed)?;
        }
        passed.resize(b.input_count(), None);
        Ok(passed.into_iter().map(Into::into).collect())
    }
}

/// Which way elements move: away from zero (1) or toward it, and where a zero goes.
struct Direction {
    outward: f64,
    from_zero: f64,
}

const DIRECTIONS: [Direction; 3] = [
    Direction { outward: 1.0, from_zero: 1.0 },
    Direction { outward: 1.0, from_zero: -1.0 },
    Direction { outward: -1.0, from_zero: -1.0 },
];

impl Direction {
    /// Each element moves by an amount of its own. A rule is linear in its vectors, so they can
    /// move far, and should: a loop may end early at a special point, and at all those close to it.
    fn moved(&self, x: &Tensor, seed: usize, is_far: bool) -> Result<Tensor> {
        let step = if is_far { 0.25 } else { x.dtype().epsilon().sqrt() };
        let numbers = values(x).map(|it| it.to_f64s()).unwrap_or_default();
        let moved = numbers.iter().take(x.spec().real_count()).enumerate().map(|(index, &value)| {
            let scatter = (((index + 7 * seed + 1) as f64).powi(2) * 0.618_033_988_749_895).fract();
            let sign = if value == 0.0 { self.from_zero } else { self.outward * value.signum() };
            if value.is_finite() { value + sign * step * (0.5 + scatter) * (value.abs() + 1.0) } else { value }
        });
        let _muted = observers::mute();
        Ok(Tensor::from_f64s(&Vec::from_iter(moved), x.spec())?.placed_like(x))
    }
}

/// Whether the ops alone account for how one result changed.
fn is_explained(outcome: &Outcome, index: usize) -> bool {
    let results = [&outcome.at_start, &outcome.at_moved, &outcome.replayed].map(|all| all.get(index)?.as_ref());
    let Some(like) = results.into_iter().flatten().next() else { return true };
    let numbers = |result: Option<&Tensor>| {
        result.and_then(values).map_or(vec![0.0; like.spec().real_count()], |it| it.to_f64s())
    };
    let ([start, moved, replayed], rounding) = (results.map(numbers), like.dtype().epsilon());
    let (mut size, mut change, mut gap) = (0.0f64, 0.0f64, 0.0f64);
    for ((start, moved), replayed) in start.into_iter().zip(moved).zip(replayed).filter(|it| it.0.0.is_finite()) {
        if !(moved.is_finite() && replayed.is_finite()) {
            return false;
        }
        (size, change) = (size.max(moved.abs()), change.max((moved - start).abs()));
        gap = gap.max((moved - replayed).abs());
    }
    // A loop that ends a step sooner or later differs by its own tolerance.
    let share = if outcome.is_same_length { rounding.sqrt().min(1e-3) } else { rounding.sqrt().clamp(1e-3, 2e-2) };
    let noise = if rounding < 1e-6 { 16.0 * rounding } else { rounding };
    gap <= share * change + noise * size
}
