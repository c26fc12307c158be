//! How the inputs and outputs of a control-flow op connect to the parameters and results of its functions.

use std::ops::Range;

use super::definition::Function;
use super::graph::Node;
use crate::eager::Flow;

/// A wire joins places that are kept or dropped together, such as the input, parameter, result and output of one tensor
/// that a loop carries. Each list gives the wire of each place.
#[derive(Default)]
pub(super) struct Wiring<'a> {
    pub(super) count: usize,
    pub(super) inputs: Vec<usize>,
    pub(super) outputs: Vec<usize>,
    pub(super) bodies: Vec<WiredBody<'a>>,
    /// What the op itself needs: a condition, or a length.
    pub(super) pinned: Vec<usize>,
    /// The attributes that count some wires.
    pub(super) counters: Vec<(&'static str, Range<usize>)>,
}

pub(super) struct WiredBody<'a> {
    pub(super) name: &'static str,
    pub(super) function: &'a Function,
    pub(super) parameters: Vec<usize>,
    pub(super) results: Vec<usize>,
}

impl<'a> Wiring<'a> {
    /// `None` for any other op, whose inputs and outputs all stay.
    pub(super) fn of(node: &'a Node) -> Option<Self> {
        let (mut it, inputs, outputs) = (Self::default(), node.inputs.len(), node.outputs.len());
        let counted = |name| node.attrs.int(name) as usize;
        match node.op.composite()?.flow {
            Flow::Cond => {
                let [condition, arguments, results] = it.wires([1, inputs - 1, outputs]);
                it.connect(&[&condition, &arguments], &[&results], &[&condition]);
                it.body(node, "if_true", &[&arguments], &[&results])?;
                it.body(node, "if_false", &[&arguments], &[&results])?;
            }
            Flow::Scan if node.attrs.bool("history") => return None,
            flow @ (Flow::Scan | Flow::Map) => {
                let (held, cut) = (if flow == Flow::Scan { counted("carried") } else { 0 }, counted("scanned"));
                let [carried, scanned, captured, stacked] = it.wires([held, cut, inputs - held - cut, outputs - held]);
                let length = scanned.start..scanned.start + 1;
                it.connect(&[&carried, &scanned, &captured], &[&carried, &stacked], &[&length]);
                it.body(node, "body", &[&carried, &scanned, &captured], &[&carried, &stacked])?;
                it.counters.push(("scanned", scanned));
                it.counters.extend((flow == Flow::Scan).then_some(("carried", carried)));
            }
            Flow::While => {
                let [carried, captured, holds] = it.wires([outputs, inputs - outputs, 1]);
                let changed = 0..node.attrs.object::<Function>("condition")?.graph().outputs.len() - 1;
                it.connect(&[&carried, &captured], &[&carried], &[&holds]);
                it.body(node, "condition", &[&carried, &captured], &[&changed, &holds])?;
                it.body(node, "body", &[&carried, &captured], &[&carried])?;
            }
            Flow::Sweeps => {
                let [count, arguments, results] = it.wires([1, inputs - 1, outputs]);
                it.connect(&[&count, &arguments], &[&results], &[&count]);
                it.body(node, "body", &[&count, &arguments], &[&results])?;
            }
            Flow::Reenact | Flow::Derivative => return None,
        }
        Some(it)
    }

    fn wires<const N: usize>(&mut self, counts: [usize; N]) -> [Range<usize>; N] {
        counts.map(|count| {
            self.count += count;
            self.count - count..self.count
        })
    }

    fn connect(&mut self, inputs: Groups, outputs: Groups, pinned: Groups) {
        (self.inputs, self.outputs, self.pinned) = (joined(inputs), joined(outputs), joined(pinned));
    }

    fn body(&mut self, node: &'a Node, name: &'static str, parameters: Groups, results: Groups) -> Option<()> {
        let function = node.attrs.object(name)?;
        self.bodies.push(WiredBody { name, function, parameters: joined(parameters), results: joined(results) });
        Some(())
    }
}

type Groups<'a> = &'a [&'a Range<usize>];

fn joined(groups: Groups) -> Vec<usize> {
    groups.iter().flat_map(|&group| group.clone()).collect()
}
