//! The axes that a function leaves open, and the sizes at which it is tried.

use std::fmt;
use std::ops::RangeInclusive;

use crate::error::{Result, ensure};
use crate::tensor::Spec;

const MOST_AXES: usize = 6;
const LARGEST_SIZE: usize = i32::MAX as usize;
/// An axis with no more sizes than this is tried at each, and so are all combinations if there are no more of them.
const FEW: usize = 64;
/// So many sizes in a row show every remainder of a division that a formula may make.
pub(super) const RUN: usize = 32;

/// A size that each call of a function chooses, within a range. See [`Traced::trace_open`](super::super::Traced::trace_open).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct OpenAxis {
    pub(crate) name: String,
    pub(crate) range: RangeInclusive<usize>,
    pub(crate) multiple: usize,
    /// Each is an argument and one of its axes.
    pub(crate) places: Vec<[usize; 2]>,
}

impl OpenAxis {
    /// A size that may be anywhere in `range`, which starts at 1 or more. Errors and ONNX files call it `name`.
    pub fn new(name: impl Into<String>, range: RangeInclusive<usize>) -> Self {
        Self { name: name.into(), range, multiple: 1, places: Vec::new() }
    }

    /// Makes it the size of this axis of this argument, both counted from 0. It may be the size of several.
    pub fn at(mut self, argument: usize, axis: usize) -> Self {
        self.places.push([argument, axis]);
        self
    }

    /// Allows only the multiples of a number, as for images that are cut into patches. Both ends must be such.
    pub fn multiple_of(self, multiple: usize) -> Self {
        Self { multiple, ..self }
    }

    fn allows(&self, size: usize) -> bool {
        self.range.contains(&size) && size.is_multiple_of(self.multiple)
    }

    pub(crate) fn count(&self) -> usize {
        (self.range.end() - self.range.start()) / self.multiple + 1
    }

    /// In rising order: a run from the lowest, the highest two, the powers of two, and some in between.
    fn trial_sizes(&self) -> Vec<usize> {
        let count = self.count();
        let run = 0..if count <= FEW { count } else { RUN + 2 };
        let scattered = (1..8).map(|part| (count as f64).powf(f64::from(part) / 8.0) as usize + 2 * RUN);
        let positions = run.chain(scattered).chain([count.saturating_sub(2), count - 1]).filter(|&at| at < count);
        let mut sizes = Vec::from_iter(positions.map(|at| self.range.start() + at * self.multiple));
        sizes.extend((0..31).map(|power| 1 << power).filter(|&size| self.allows(size)));
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }
}

/// As in `batch in 1..=64`.
impl fmt::Display for OpenAxis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {:?}", self.name, self.range)?;
        if self.multiple > 1 { write!(f, ", a multiple of {}", self.multiple) } else { Ok(()) }
    }
}

pub(super) fn check(axes: &[OpenAxis], parameters: &[Spec]) -> Result<()> {
    ensure!(axes.len() <= MOST_AXES, "{} axes are open, and the limit is {MOST_AXES}", axes.len());
    let mut taken = hashbrown::HashSet::new();
    for (index, axis @ OpenAxis { name, range, multiple, places }) in axes.iter().enumerate() {
        let is_new = axes[..index].iter().all(|other| other.name != *name);
        ensure!(is_new && !name.is_empty(), "each open axis needs a name of its own, and {name:?} is not one");
        let is_within = *range.start() >= 1 && *range.end() <= LARGEST_SIZE && !range.is_empty();
        ensure!(is_within, "the range of `{name}` is {range:?}, but must be a part of 1..={LARGEST_SIZE}");
        let has_ends = axis.allows(*range.start()) && axis.allows(*range.end());
        ensure!(has_ends, "the range of `{name}`, {range:?}, must start and end at multiples of {multiple}");
        ensure!(!places.is_empty(), "`{name}` is the size of no axis: give it one with `at`");
        for &[argument, at] in places {
            let exists = parameters.get(argument).is_some_and(|spec| at < spec.rank());
            ensure!(exists, "`{name}` is at axis {at} of argument {argument}, but the arguments are {parameters:?}");
            ensure!(taken.insert([argument, at]), "axis {at} of argument {argument} is left open twice");
        }
    }
    Ok(())
}

/// The parameters with these sizes for the open axes.
pub(super) fn resized(parameters: &[Spec], axes: &[OpenAxis], sizes: &[usize]) -> Vec<Spec> {
    let mut shapes = Vec::from_iter(parameters.iter().map(|spec| spec.shape().to_vec()));
    for (axis, &size) in axes.iter().zip(sizes) {
        axis.places.iter().for_each(|&[argument, at]| shapes[argument][at] = size);
    }
    parameters.iter().zip(shapes).map(|(spec, shape)| spec.with_shape(shape)).collect()
}

/// The size that a call gives each axis.
pub(super) fn sizes_of(axes: &[OpenAxis], arguments: &[&Spec]) -> Result<Vec<usize>> {
    let size_of = |axis: &OpenAxis| {
        let mut sizes = Vec::new();
        for &[argument, at] in &axis.places {
            let (given, name) = (arguments[argument], &axis.name);
            let size = given.shape().get(at).copied().filter(|&size| axis.allows(size));
            ensure!(size.is_some(), "argument {argument} is {given}, but its axis {at} must be {axis}");
            sizes.extend(size);
            let first = sizes[0];
            ensure!(
                size == Some(first),
                "argument {argument} is {given}, but its axis {at} must be {name}, here {first}"
            );
        }
        Ok(sizes[0])
    };
    axes.iter().map(size_of).collect()
}

/// The sizes to trace at, each with one for every axis. The largest come first.
pub(crate) fn samples(axes: &[OpenAxis]) -> Vec<Vec<usize>> {
    let lists = Vec::from_iter(axes.iter().map(OpenAxis::trial_sizes));
    let mut samples = if lists.iter().map(Vec::len).product::<usize>() <= FEW {
        combinations(&lists)
    } else {
        let ends = Vec::from_iter(axes.iter().map(|axis| vec![*axis.range.start(), *axis.range.end()]));
        [combinations(&ends), mixed(&lists), equal(axes, &lists[0])].concat()
    };
    samples.sort_unstable_by(|a, b| b.cmp(a));
    samples.dedup();
    samples
}

fn combinations(lists: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let mut all = vec![Vec::new()];
    for list in lists {
        all = all.iter().flat_map(|start| list.iter().map(move |size| [start, &[*size][..]].concat())).collect();
    }
    all
}

/// Every size of each list but its first, in an order that is unrelated to that of the other lists.
fn mixed(lists: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let shuffled = |(axis, list): (usize, &Vec<usize>)| {
        let mut rest = list[usize::from(list.len() > 2)..].to_vec();
        rest.sort_by_key(|&size| ((size + 101 * axis + 7) as u32).wrapping_pow(3).wrapping_mul(0x9E37_79B9));
        rest
    };
    let lists = Vec::from_iter(lists.iter().enumerate().map(shuffled));
    let longest = lists.iter().map(Vec::len).max().unwrap_or(0);
    (0..longest).map(|at| lists.iter().map(|list| list[at % list.len()]).collect()).collect()
}

/// A closure may take two equal sizes for one axis, so a few are tried together.
fn equal(axes: &[OpenAxis], sizes: &[usize]) -> Vec<Vec<usize>> {
    let shared = sizes.iter().filter(|&&size| axes.iter().all(|axis| axis.allows(size)));
    shared.take(4).map(|&size| vec![size; axes.len()]).collect()
}

/// As in `batch = 2, time = 5`.
pub(crate) fn describe(axes: &[OpenAxis], sizes: &[usize]) -> String {
    Vec::from_iter(axes.iter().zip(sizes).map(|(axis, size)| format!("{} = {size}", axis.name))).join(", ")
}
