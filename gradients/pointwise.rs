//! Lets the rule of an elementwise op be just its formula.
//!
//! On complex numbers the formula is shown the conjugates of what was saved. For a holomorphic function that is real on
//! the real axis, its slope there is the conjugate of its slope, which is what a gradient needs.

use super::{Contribution, Edge, Rules, Saves};
use crate::eager::Op;
use crate::tensor::Tensor;

pub(super) const NOTHING: Saves = Saves::NOTHING;
pub(super) const INPUTS: Saves = Saves::INPUTS;
pub(super) const FIRST: Saves = Saves::input(0);
pub(super) const SECOND: Saves = Saves::input(1);
pub(super) const OUTPUT: Saves = Saves::OUTPUTS;

/// `g` times a partial derivative, from the op's two inputs. One that was not saved may not be read.
type Partial = fn(Tensor, &Tensor, &Tensor) -> Tensor;

#[inline]
fn saved(edge: &Edge) -> &Tensor {
    edge.held.value().unwrap_or_else(|| Tensor::absent())
}

impl Rules {
    /// `formula` takes `g` and whichever of the input and the output is saved. It rounds only once.
    pub(super) fn unary(&mut self, op: &'static Op, saves: Saves, formula: fn(Tensor, &Tensor) -> Tensor) {
        self.add_unary(op, saves, formula, false);
    }

    /// The same for a formula of several steps, which sees half floats as f32 so that no step overflows.
    pub(super) fn composed_unary(&mut self, op: &'static Op, saves: Saves, formula: fn(Tensor, &Tensor) -> Tensor) {
        self.add_unary(op, saves, formula, true);
    }

    /// A formula for each input, with what it reads. Broadcasting is undone here.
    pub(super) fn binary(&mut self, op: &'static Op, first: (Saves, Partial), second: (Saves, Partial)) {
        self.add_binary(op, [first, second], false);
    }

    /// The same for formulas of several steps.
    pub(super) fn composed_binary(&mut self, op: &'static Op, first: (Saves, Partial), second: (Saves, Partial)) {
        self.add_binary(op, [first, second], true);
    }

    fn add_unary(&mut self, op: &'static Op, saves: Saves, formula: fn(Tensor, &Tensor) -> Tensor, is_composed: bool) {
        self.add(op, saves, move |b| {
            let edge = if saves == OUTPUT { &b.outputs[0] } else { &b.inputs[0] };
            let (g, x) = (b.take_upstream(), saved(edge));
            match is_composed && g.dtype().is_half() {
                true => [formula(g.widened(), &x.widened()).into_dtype(g.dtype())],
                false if g.dtype().is_complex() => [formula(g, &x.conj())],
                false => [formula(g, x)],
            }
        });
    }

    fn add_binary(&mut self, op: &'static Op, partials: [(Saves, Partial); 2], is_composed: bool) {
        self.add(op, partials.map(|partial| partial.0), move |b| {
            let (g, x, y) = (b.take_upstream(), saved(&b.inputs[0]), saved(&b.inputs[1]));
            let gradient = |input: usize, g: Tensor| {
                let ((saves, formula), spec) = (partials[input], b.input_spec(input));
                // Terms that are to be summed may be too large or too small for a half float.
                if g.dtype().is_half() && (is_composed || saves != NOTHING && spec.shape() != g.shape()) {
                    let [x, y] =
                        [(0, x), (1, y)].map(|(at, it)| if saves.has_input(at) { it.widened() } else { it.clone() });
                    return Some(formula(g.widened(), &x, &y).into_sum_to(spec.shape()).into_dtype(spec.dtype()));
                }
                if g.dtype().is_complex() {
                    let [x, y] =
                        [(0, x), (1, y)].map(|(at, it)| if saves.has_input(at) { it.conj() } else { it.clone() });
                    return Some(formula(g, &x, &y).into_sum_to(spec.shape()));
                }
                Some(formula(g, x, y).into_sum_to(spec.shape()))
            };
            match (b.wants(0), b.wants(1)) {
                (true, true) => [gradient(0, g.clone()), gradient(1, g)],
                (true, false) => [gradient(0, g), None],
                (false, _) => [None, gradient(1, g)],
            }
        });
    }

    /// Ops that are constant between their steps.
    pub(super) fn flat(&mut self, ops: &[&'static Op]) {
        ops.iter().for_each(|op| self.add(op, NOTHING, |_| [Contribution::ZERO]));
    }
}
