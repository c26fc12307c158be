//! Runs work that is cut along one axis in parts, each on one thread, and joins their results.

use std::ops::Range;
use std::sync::OnceLock;

use super::facts::Share;
use crate::error::Result;
use crate::kernels::threads::{parallel_for, piece, with_thread_count};
use crate::kernels::tiles::{self, Strided};
use crate::tensor::{Shape, Spec, Tensor, layout};

/// At least. An axis of size 1 would be broadcast, and has no place in a layout.
pub(crate) const UNITS_IN_A_PART: usize = 2;

/// Work of so many units, of which every cut axis holds a whole number.
#[derive(Clone, Copy)]
pub(crate) struct Units(pub(crate) usize);

type RunPart<'a> = &'a (dyn Fn(&Range<usize>) -> Result<Vec<Tensor>> + Sync);

impl Units {
    /// A share of a value, in a part of so many units.
    pub(crate) fn spec_in(self, units: usize, spec: &Spec, share: Share) -> Spec {
        let mut shape = Shape::from_slice(spec.shape());
        if let Share::Cut(axis) = share {
            shape[axis] = shape[axis] / self.0 * units;
        }
        spec.with_shape(shape)
    }

    /// A view of the share of `whole` that some units make up.
    pub(crate) fn part(self, units: &Range<usize>, whole: &Tensor, share: Share) -> Tensor {
        let Share::Cut(axis) = share else { return whole.clone() };
        let offset = (whole.shape()[axis] / self.0 * units.start) as isize * whole.strides()[axis];
        whole.view(self.spec_in(units.len(), whole.spec(), share).shape(), whole.strides().into(), offset)
    }

    /// Outputs of these specs, from `count` parts, whose results are converted to fit. Terms are added in order.
    pub(crate) fn run(
        self,
        count: usize,
        (specs, shares): (&[Spec], &[Share]),
        run_part: RunPart,
        add: &dyn Fn(Tensor, Tensor) -> Result<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let joined: Vec<OnceLock<Result<Tensor>>> = specs.iter().map(|_| OnceLock::new()).collect();
        let run_and_place = |units: Range<usize>| {
            let mut terms = Vec::new();
            for (index, (part, &share)) in run_part(&units)?.into_iter().zip(shares).enumerate() {
                if share == Share::Term {
                    terms.push(part);
                    continue;
                }
                let allocate =
                    || Tensor::allocate_in_order(&specs[index], layout::memory_order(part.strides()).into_iter());
                let place =
                    self.part(&units, joined[index].get_or_init(allocate).as_ref().map_err(Clone::clone)?, share);
                assert_eq!(place.shape(), part.shape());
                let operands: [Strided; 2] = [&place, &part].map(|it| it.strided(part.shape()));
                // SAFETY: nothing reads the output yet, and each part has its own place.
                unsafe { tiles::map(part.shape(), &operands, Tensor::conversion(part.dtype(), place.dtype())) };
            }
            Ok(terms.into_iter())
        };
        let parts: Vec<OnceLock<Result<_>>> = (0..count).map(|_| OnceLock::new()).collect();
        parallel_for(count, &|index| {
            parts[index].get_or_init(|| with_thread_count(1, || run_and_place(piece(self.0, count, index))));
        });

        let mut parts = parts.into_iter().filter_map(OnceLock::into_inner).collect::<Result<Vec<_>>>()?;
        let finish = |(joined, spec): (OnceLock<_>, &Spec)| {
            joined.into_inner().unwrap_or_else(|| {
                let mut terms = parts.iter_mut().filter_map(Iterator::next);
                let first = terms.next().expect("there are several parts");
                Ok(terms.try_fold(first, add)?.in_dtype(spec.dtype())?.into_owned())
            })
        };
        joined.into_iter().zip(specs).map(finish).collect()
    }
}
