//! How an op's axes map from its inputs to its outputs. Stripes cut a call along such an axis, and `vmap` does the
//! reverse: it joins many calls along one.

use smallvec::{SmallVec, smallvec};

use super::call_spec::CallSpec;
use crate::eager::Attr;

#[derive(Clone, Copy)]
pub(crate) enum AxisMap {
    /// It works on so many of the last axes. The inputs have any axes before those in common, and the outputs start
    /// with them.
    Leading(usize),
    /// The same, but the inputs broadcast against each other.
    Broadcasting(usize),
    /// It works along the axes that its attribute `axis` or `axes` names, and carries the others along.
    Along,
    /// The same, and it adds up along them.
    SummingAlong,
    /// Its work divides in these ways, of which the best come first.
    Listed(fn(&CallSpec) -> Vec<Way>),
    /// Its work does not divide.
    Indivisible,
}

/// What each part of a divided call holds of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Share {
    Whole,
    /// Its own stretch of this axis.
    Cut(usize),
    /// One term of a sum.
    Term,
}

/// Given these shares of its inputs, an op computes these shares of its outputs.
#[derive(Clone, Debug)]
pub(crate) struct Way {
    pub(crate) inputs: SmallVec<[Share; 4]>,
    pub(crate) outputs: SmallVec<[Share; 4]>,
    /// Whether the axis is made of as many groups as the attribute `groups` says, which no cut may part.
    pub(crate) is_grouped: bool,
}

impl Way {
    pub(crate) fn new(inputs: &[Share], outputs: &[Share]) -> Self {
        Self { inputs: inputs.into(), outputs: outputs.into(), is_grouped: false }
    }

    pub(crate) fn grouped(self) -> Self {
        Self { is_grouped: true, ..self }
    }
}

impl AxisMap {
    /// Those that cut the outer axes come first.
    pub(crate) fn ways(self, call: &CallSpec) -> Vec<Way> {
        if call.inputs.is_empty() || call.outputs.is_empty() {
            return Vec::new();
        }
        match self {
            Self::Leading(last) => {
                let rank = call.inputs.iter().map(|spec| spec.rank()).min().unwrap_or(0);
                (0..rank.saturating_sub(last)).map(|axis| call.carrying(axis, usize::MAX)).collect()
            }
            Self::Broadcasting(last) => {
                let cutting = |axis| {
                    let inputs: Vec<_> = (0..call.inputs.len()).map(|input| call.aligned(input, axis)).collect();
                    Way::new(&inputs, &[Share::Cut(axis)])
                };
                (0..call.output().len() - last).map(cutting).collect()
            }
            Self::Along => call.along(false),
            Self::SummingAlong => call.along(true),
            Self::Listed(ways) => ways(call),
            Self::Indivisible => Vec::new(),
        }
    }
}

impl CallSpec<'_> {
    /// One axis is cut in every output, and in the first `count` inputs.
    pub(crate) fn carrying(&self, axis: usize, count: usize) -> Way {
        let inputs = (0..self.inputs.len()).map(|index| if index < count { Share::Cut(axis) } else { Share::Whole });
        Way { inputs: inputs.collect(), outputs: smallvec![Share::Cut(axis); self.outputs.len()], is_grouped: false }
    }

    /// A way with as many of these shares as the call has inputs and outputs.
    pub(crate) fn way(&self, inputs: &[Share], outputs: &[Share]) -> Way {
        Way::new(&inputs[..self.inputs.len()], &outputs[..self.outputs.len()])
    }

    /// The share of an input that is broadcast to the output's rank, when that is cut along `axis`.
    pub(crate) fn aligned(&self, input: usize, axis: usize) -> Share {
        let own = (axis + self.input(input).len()).checked_sub(self.output().len());
        own.filter(|&own| self.input(input)[own] != 1).map_or(Share::Whole, Share::Cut)
    }

    /// The axes of the first input that the attribute `axis` or `axes` names. A scalar counts as having one.
    pub(crate) fn named_axes(&self) -> Vec<usize> {
        let position = |axis: &i64| axis.rem_euclid(self.input(0).len().max(1) as i64) as usize;
        match self.attrs.get("axis") {
            Some(Attr::Int(axis)) => vec![position(axis)],
            _ => self.attrs.ints("axes").iter().map(position).collect(),
        }
    }

    fn along(&self, sums: bool) -> Vec<Way> {
        let (named, shape) = (self.named_axes(), self.input(0));
        let drops_named = self.output().len() < shape.len();
        let cutting = |axis: usize| {
            let output = match named.contains(&axis) {
                true => sums.then_some(Share::Term)?,
                false if drops_named => Share::Cut(axis - named.iter().filter(|&&other| other < axis).count()),
                false => Share::Cut(axis),
            };
            let is_common = self.inputs.iter().all(|spec| spec.shape().get(axis) == Some(&shape[axis]));
            is_common.then(|| Way { outputs: smallvec![output; self.outputs.len()], ..self.carrying(axis, usize::MAX) })
        };
        (0..shape.len()).filter_map(cutting).collect()
    }
}
