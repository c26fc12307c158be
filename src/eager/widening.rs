//! Lets a kernel for f32 serve half floats. A large call is widened a slab at a time, which stays in the cache.

use std::borrow::Cow;
use std::iter::zip;
use std::ops::Range;

use super::facts::{CallSpec, Share, Way};
use super::op::Call;
use super::parts::{UNITS_IN_A_PART, Units};
use crate::error::Result;
use crate::kernels::threads::thread_count;
use crate::tensor::{Spec, Tensor, layout};

/// The elements in a slab.
const SLAB: usize = 1 << 16;
/// Each slab's terms of a sum are kept until the end.
const MOST_SLABS: usize = 1024;

type Compute = fn(&mut Call) -> Result<Vec<Tensor>>;

impl Call<'_, '_> {
    /// Runs `kernel`, showing it half floats as f32 and rounding its outputs back.
    pub(crate) fn widened(&mut self, kernel: Compute) -> Result<Vec<Tensor>> {
        if !self.inputs().map(Tensor::spec).chain(self.outputs).any(|spec| spec.dtype().is_half()) {
            return kernel(self);
        }
        // A slab's error has the wrong positions in it, so then the whole is run.
        if let Some(Ok(outputs)) = self.in_slabs(kernel) {
            return Ok(outputs);
        }
        let mut inputs = self.inputs().map(widened).collect::<Result<Vec<_>>>()?;
        let outputs: Vec<_> = self.outputs.iter().map(|spec| spec.with_dtype(spec.dtype().widened())).collect();
        let wide = kernel(&mut Call { inputs: &mut inputs, outputs: &outputs, audience: None, ..*self })?;
        zip(&wide, self.outputs).map(|(y, spec)| Ok(converted(y, spec)?.into_owned())).collect()
    }

    /// `None` if the call is small, or does not divide.
    fn in_slabs(&self, kernel: Compute) -> Option<Result<Vec<Tensor>>> {
        let largest = self.inputs().map(Tensor::spec).chain(self.outputs).map(Spec::numel).max()?;
        let (way, units) = (largest >= 2 * SLAB).then(|| self.outermost_way())??;
        let count = (largest / SLAB).next_multiple_of(thread_count()).min(MOST_SLABS).min(units.0 / UNITS_IN_A_PART);
        let (&Self { op, attrs, outputs, line, .. }, inputs) = (self, Vec::from_iter(self.inputs()));
        let run_slab = |slab: &Range<usize>| {
            let parts: Vec<_> = zip(&inputs, &way.inputs).map(|(x, &share)| units.part(slab, x, share)).collect();
            let inputs = &mut parts.iter().map(widened).collect::<Result<Vec<_>>>()?;
            let part_of = |(spec, &share): (&Spec, &Share)| {
                units.spec_in(slab.len(), spec, share).with_dtype(spec.dtype().widened())
            };
            let outputs = &zip(outputs, &way.outputs).map(part_of).collect::<Vec<_>>();
            let attrs = &op.attrs_for_shape(attrs, outputs[0].shape());
            kernel(&mut Call { op, inputs, attrs, outputs, line, audience: None })
        };
        Some(units.run(count, (outputs, &way.outputs), &run_slab, &add))
    }

    /// Of the ways to divide the call, the one whose slabs lie furthest apart in memory.
    fn outermost_way(&self) -> Option<(Way, Units)> {
        let inputs = &self.inputs().map(Tensor::spec).collect::<Vec<_>>();
        let ways = self.op.facts.axes?.ways(&CallSpec { inputs, outputs: self.outputs, attrs: self.attrs });
        let measured = |way: Way| {
            let cuts = zip(self.inputs(), &way.inputs).filter_map(|(x, share)| match *share {
                Share::Cut(axis) => Some((x.strides()[axis].abs(), x.shape()[axis])),
                Share::Whole | Share::Term => None,
            });
            let (stride, units) = cuts.max()?;
            let is_plain = !way.is_grouped && !way.inputs.contains(&Share::Term);
            (is_plain && units >= 2 * UNITS_IN_A_PART).then_some((stride, way, Units(units)))
        };
        ways.into_iter().filter_map(measured).max_by_key(|it| it.0).map(|(_, way, units)| (way, units))
    }
}

fn widened(x: &Tensor) -> Result<Cow<'_, Tensor>> {
    converted(x, &x.spec().with_dtype(x.dtype().widened()))
}

/// A copy keeps a layout such as channels-last.
fn converted<'a>(x: &'a Tensor, spec: &Spec) -> Result<Cow<'a, Tensor>> {
    if x.dtype() == spec.dtype() || x.strides().contains(&0) {
        return x.in_dtype(spec.dtype());
    }
    let mut copy = Tensor::allocate_in_order(spec, layout::memory_order(x.strides()).into_iter())?;
    copy.copy_from(x);
    Ok(Cow::Owned(copy))
}

fn add(sum: Tensor, term: Tensor) -> Result<Tensor> {
    let (sum, term) = (sum.row_major()?, term.row_major()?);
    let terms = zip(sum.values::<f32>(), term.values::<f32>());
    Tensor::build(sum.shape(), |out: &mut [f32]| zip(out, terms).for_each(|(out, (sum, term))| *out = sum + term))
}
