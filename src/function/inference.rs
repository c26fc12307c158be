//! Shape inference where some sizes are not yet known.
//!
//! Ops infer only from whole shapes. So the open sizes are filled in with many trial values: a size of an output is
//! known if it is the same in every trial that the op accepts, and the node is in conflict if the op accepts none.
//! Nothing runs on the result: each call infers again, from its own arguments.

use crate::eager::{Attr, Attrs, Op};
use crate::error::Result;
use crate::tensor::{Shape, Spec};

/// Stands for a size that is not yet known.
pub(crate) const OPEN: usize = usize::MAX;
/// Larger than any window or slice is likely to be, and divisible by most small numbers.
const LARGE: [usize; 2] = [5040, 720_720];

pub(super) fn is_open(spec: &Spec) -> bool {
    spec.shape().contains(&OPEN)
}

/// Whether both could describe one tensor.
pub(super) fn may_match(a: &Spec, b: &Spec) -> bool {
    let mut sizes = a.shape().iter().zip(b.shape());
    a.dtype() == b.dtype() && a.rank() == b.rank() && sizes.all(|(&a, &b)| a == b || a == OPEN || b == OPEN)
}

/// As in `f32[?, 3]`.
pub(super) fn show(spec: &Spec) -> String {
    spec.to_string().replace(&OPEN.to_string(), "?")
}

pub(super) fn infer(op: &Op, inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let infer_whole = |inputs: &[&Spec]| {
        inputs.iter().try_for_each(|spec| spec.byte_size().map(drop))?;
        op.infer(inputs, attrs)
    };
    if !inputs.iter().any(|spec| is_open(spec)) {
        return infer_whole(inputs);
    }
    // `size` is given the count of open sizes so far, and the axis as counted from the end.
    let trial = |size: &dyn Fn(usize, usize) -> usize| {
        let mut count = 0..;
        let mut fill = |spec: &Spec| {
            let sizes = spec.shape().iter().zip((0..spec.rank()).rev());
            let mut next = |from_end| size(count.next().unwrap_or_default(), from_end);
            spec.with_shape(
                sizes.map(|(&it, from_end)| if it == OPEN { next(from_end) } else { it }).collect::<Shape>(),
            )
        };
        let filled: Vec<_> = inputs.iter().map(|spec| fill(spec)).collect();
        infer_whole(&filled.iter().collect::<Vec<_>>())
    };
    let of_another_input = |from_end: usize| {
        inputs.iter().find_map(|spec| spec.shape().iter().rev().nth(from_end).copied().filter(|&size| size != OPEN))
    };
    let open_count = inputs.iter().flat_map(|spec| spec.shape()).filter(|&&size| size == OPEN).count();
    let mut accepted = Vec::new();
    for size in trial_sizes(inputs, attrs) {
        accepted.extend(trial(&|_, _| size));
        accepted.extend(trial(&|_, from_end| of_another_input(from_end).unwrap_or(size)));
        for (varied, others) in (0..open_count.min(8)).flat_map(|varied| [(varied, 1), (varied, 64)]) {
            accepted.extend(trial(&|index, _| if index == varied { size } else { others }));
        }
    }
    accepted.into_iter().reduce(in_common).map_or_else(|| trial(&|_, _| 1), Ok)
}

fn in_common(a: Vec<Spec>, b: Vec<Spec>) -> Vec<Spec> {
    let sizes = |a: &Spec, b: &Spec| -> Shape {
        a.shape().iter().zip(b.shape()).map(|(&a, &b)| if a == b { a } else { OPEN }).collect()
    };
    a.iter().zip(&b).map(|(a, b)| a.with_shape(sizes(a, b))).collect()
}

/// Small sizes, large ones, and those that the other sizes and the attributes could call for.
fn trial_sizes(inputs: &[&Spec], attrs: &Attrs) -> Vec<usize> {
    let known = |spec: &&Spec| spec.shape().iter().copied().filter(|&size| size != OPEN).collect();
    let mut lists: Vec<Vec<usize>> = inputs.iter().map(known).collect();
    lists.extend(attrs.iter().filter_map(|(_, attr)| match attr {
        Attr::Int(int) => Some(vec![int.unsigned_abs() as usize]),
        Attr::Ints(ints) => Some(ints.iter().map(|int| int.unsigned_abs() as usize).collect()),
        Attr::Shape(shape) => Some(shape.clone()),
        _ => None,
    }));
    let mut seen = lists.concat();
    for list in &lists {
        seen.push(list.iter().fold(0, |sum, size| size.saturating_add(sum)));
        seen.push(list.iter().fold(1, |product, size| size.saturating_mul(product)));
    }
    let distinct = |mut sizes: Vec<usize>| {
        sizes.sort_unstable();
        sizes.dedup();
        sizes.retain(|size| (1..=u32::MAX as usize).contains(size) && *size != OPEN);
        sizes
    };
    let seen = distinct(seen);
    let pairs = seen.iter().flat_map(|&a| seen.iter().take(16).flat_map(move |&b| [a, a.saturating_mul(b), a / b]));
    distinct(pairs.chain(1..=8).chain(LARGE).collect())
}
