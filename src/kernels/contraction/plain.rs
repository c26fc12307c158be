//! Contractions one step at a time, for integers.

use super::axis::{A, B, OUT};
use super::{AxisLoop, Source};
use crate::kernels::stored::Stored;

/// Adds the products to `out`, wrapping on overflow. The loops mean what they do to [`contract`](super::contract).
pub(crate) fn contract_integers(loops: &[AxisLoop], a: Source<i64>, b: Source<i64>, out: &mut [i64]) {
    let (Stored::Wide(left), Stored::Wide(right)) = (a.data, b.data) else { unreachable!("integers are stored whole") };
    if loops.iter().all(|each| each.len > 0) {
        for_each_step(loops, [a.offset, b.offset, 0, 0], &mut |at| {
            out[at[OUT]] = out[at[OUT]].wrapping_add(left[at[A]].wrapping_mul(right[at[B]]));
        });
    }
}

/// Visits the position in each operand of every step of the loops.
pub(super) fn for_each_step(loops: &[AxisLoop], at: [usize; 4], visit: &mut impl FnMut([usize; 4])) {
    let Some((outer, inner)) = loops.split_first() else { return visit(at) };
    for index in 0..outer.len as isize {
        for_each_step(inner, std::array::from_fn(|of| at[of].wrapping_add_signed(index * outer.strides[of])), visit);
    }
}
