//! Scans of unknown length, for a back end whose shapes are static.
//!
//! They run a block of steps at a time. Each leaves checkpoints of its state, from which a later scan computes the
//! block of results that it needs. The checkpoints are a fixed number, so past that many blocks they lie further apart.

use std::panic::Location;

use hashbrown::HashMap;

use super::cond::choose;
use super::scan::scan_tensors;
use super::sweeps::stacks;
use crate::eager::{Line, attrs, run};
use crate::error::Result;
use crate::function::bodies::{ScanForm, body};
use crate::function::graph::{Graph, Node, Value};
use crate::function::tracer::Body;
use crate::ops::indexing::TAKE_ADD;
use crate::tensor::{DType, Tensor};

type CountedStep<'a> = &'a dyn Fn(&Tensor, Vec<Tensor>) -> Result<Vec<Tensor>>;

/// The crate's own tests reach the same cases with far fewer steps.
const STEPS_IN_A_BLOCK: usize = if cfg!(test) { 3 } else { 32 };
/// A scan keeps as many checkpoints as fit in this, within the bounds below.
const CHECKPOINT_BYTES: usize = 64 << 20;
const CHECKPOINTS: [usize; 2] = if cfg!(test) { [2, 2] } else { [32, 4096] };

pub(super) type WhileLoop = fn(Vec<Tensor>, Line, Body, Body) -> Result<Vec<Tensor>>;

/// The outputs of the op `Sweeps`, whose function has this graph.
pub(super) fn in_blocks(inputs: &[Tensor], graph: &Graph, while_loop: WhileLoop) -> Result<Vec<Tensor>> {
    let (count, is_stack) = (inputs[0].clone(), stacks(graph));
    let blocks = quotient(&(&count + (STEPS_IN_A_BLOCK as i64 - 1)), &Tensor::new(STEPS_IN_A_BLOCK as i64));
    let mut it = Blocks { graph, count, blocks, while_loop, scans: HashMap::new() };
    graph.replay_with(inputs.to_vec(), &mut |node, inputs| {
        if !node.inputs.iter().any(|value| is_stack[value.index()]) {
            return Ok(None);
        }
        let mut outputs = it.sweep(node, inputs.iter().map(|input| Tensor::clone(input)).collect())?;
        outputs.resize(node.outputs.len(), Tensor::absent().clone());
        Ok(Some(outputs))
    })
}

struct Blocks<'a> {
    graph: &'a Graph,
    count: Tensor,
    blocks: Tensor,
    while_loop: WhileLoop,
    /// The scans so far, by their first output.
    scans: HashMap<Value, Swept>,
}

struct Swept {
    captured: Vec<Tensor>,
    /// For each carried tensor, its value before every so many blocks.
    checkpoints: Vec<Tensor>,
    spacing: Tensor,
}

/// The blocks of stacked results that have been computed for one block of steps.
type Parts = HashMap<Value, Tensor>;

impl Blocks<'_> {
    /// Runs a scan from end to end, and gives its last state.
    fn sweep(&mut self, node: &Node, mut state: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let ScanForm { carried, scanned, .. } = ScanForm::of(&node.attrs);
        let captured = state.split_off(carried + scanned);
        state.truncate(carried);
        let bytes: usize = state.iter().map(|it| it.numel() * it.dtype().size()).sum();
        let slots = (CHECKPOINT_BYTES / bytes.max(1)).clamp(CHECKPOINTS[0], CHECKPOINTS[1]);
        let spacing = quotient(&(&self.blocks + (slots as i64 - 1)), &Tensor::new(slots as i64)).maximum(1);
        // Added to -0, every number keeps its sign.
        let empty = |it: &Tensor| Tensor::scalar(-0.0, it.dtype()).broadcast_to([&[slots], it.shape()].concat());
        let start = [state.clone(), state.iter().map(empty).collect()].concat();
        let used = quotient(&(&self.blocks + &spacing - 1), &spacing);
        let mut state = self.count_up(&Tensor::new(0i64), &used, start, &|slot, mut state| {
            let checkpoints = state.split_off(carried).into_iter().zip(&state);
            let keep =
                |(all, one): (Tensor, &Tensor)| run(&TAKE_ADD, [all.into(), slot.into(), one.into()], attrs!(axis = 0));
            let checkpoints: Vec<_> = checkpoints.map(keep).collect();
            let (from, to) = (slot * &spacing, ((slot + 1) * &spacing).minimum(&self.blocks));
            Ok([self.advance(node, &captured, state, &from, &to)?, checkpoints].concat())
        })?;
        self.scans.insert(node.output(), Swept { captured, checkpoints: state.split_off(carried), spacing });
        Ok(state)
    }

    /// Takes a scan's state from one of its blocks, as it counts them, to another.
    fn advance(
        &self,
        node: &Node,
        captured: &[Tensor],
        state: Vec<Tensor>,
        from: &Tensor,
        to: &Tensor,
    ) -> Result<Vec<Tensor>> {
        self.count_up(from, to, state, &|turn, state| {
            let carried = state.len();
            let mut outputs = self.run_block(node, captured, state, &self.in_turn(node, turn), &mut Parts::new())?;
            outputs.truncate(carried);
            Ok(outputs)
        })
    }

    /// Turns the number of a block into its place in a scan's order, or back.
    fn in_turn(&self, node: &Node, block: &Tensor) -> Tensor {
        if ScanForm::of(&node.attrs).reverse { &self.blocks - 1 - block } else { block.clone() }
    }

    fn run_block(
        &self,
        node: &Node,
        captured: &[Tensor],
        state: Vec<Tensor>,
        block: &Tensor,
        parts: &mut Parts,
    ) -> Result<Vec<Tensor>> {
        let (ScanForm { carried, scanned, reverse }, step) =
            (ScanForm::of(&node.attrs), body(&node.attrs, "body")?.graph());
        let xs = node.inputs[carried..carried + scanned].iter().map(|&value| self.part(value, block, parts));
        let zeros: Vec<_> = step.outputs[carried..].iter().map(|&it| Tensor::repeated(0.0, step.spec_of(it))).collect();
        scan_tensors(state, xs.collect::<Result<_>>()?, reverse, node.line, &mut |own| {
            let taken: Body = &mut |_| step.replay([&own, captured].concat());
            choose(&own[carried].lt(&self.count), [taken, &mut |_| Ok([&own[..carried], &zeros].concat())], node.line)
        })
    }

    /// One block of a stack.
    fn part(&self, stack: Value, block: &Tensor, parts: &mut Parts) -> Result<Tensor> {
        let Some(node) = self.graph.producer(stack) else {
            return Ok(block * STEPS_IN_A_BLOCK as i64 + Tensor::arange(0, STEPS_IN_A_BLOCK as i64, 1, DType::I64));
        };
        if !parts.contains_key(&stack) {
            let (Swept { captured, checkpoints, spacing }, turn) =
                (&self.scans[&node.output()], self.in_turn(node, block));
            let slot = quotient(&turn, spacing);
            let kept = checkpoints.iter().map(|all| all.take(&slot, 0)).collect();
            let state = self.advance(node, captured, kept, &(slot * spacing), &turn)?;
            let outputs = self.run_block(node, captured, state, block, parts)?;
            parts.extend(node.outputs().zip(outputs));
        }
        Ok(parts[&stack].clone())
    }

    fn count_up(&self, from: &Tensor, to: &Tensor, state: Vec<Tensor>, step: CountedStep) -> Result<Vec<Tensor>> {
        let next: Body = &mut |mut state| {
            let at = state.remove(0);
            Ok([vec![&at + 1], step(&at, state)?].concat())
        };
        let start = [vec![from.clone()], state].concat();
        Ok((self.while_loop)(start, Location::caller(), &mut |state| Ok(vec![state[0].lt(to)]), next)?.split_off(1))
    }
}

/// Of two i64s that are not negative, rounded down.
fn quotient(dividend: &Tensor, divisor: &Tensor) -> Tensor {
    ((dividend.cast(DType::F64) + 0.5) / divisor.cast(DType::F64)).cast(DType::I64)
}

#[cfg(test)]
mod tests {
    use crate::function::{function, while_loop};
    use crate::{Result, Tensor, grad};

    #[test]
    fn derivatives_are_right_however_far_apart_the_checkpoints_lie() -> Result<()> {
        let looped = |x: &Tensor, count: &Tensor| {
            let step = |(at, y): (Tensor, Tensor)| (at + 1, (y * x).sin() + 0.7);
            Ok(while_loop((Tensor::new(0), x.clone()), |(at, _)| at.lt(count), step)?.1)
        };
        let curvature = |x: &Tensor, count: &Tensor| grad(x, |x| grad(x, |x| looped(x, count).map(|y| y.square())));
        let x = Tensor::new(0.9);
        let decomposed = function(|[x, count]| curvature(x, count)).trace([&x, &Tensor::new(0)])?.decomposed()?;
        for count in [0, 1, 3, 6, 7, 14].map(Tensor::new) {
            approx::assert_relative_eq!(
                decomposed.call(&[&x, &count])?[0],
                curvature(&x, &count)?,
                max_relative = 1e-10
            );
        }
        Ok(())
    }
}
