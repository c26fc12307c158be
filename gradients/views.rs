use super::{Rules, Saves};
use crate::ops::views::*;

pub(super) fn register(rules: &mut Rules) {
    rules.none(&[&STOP_GRADIENT], "that is its purpose");
    rules.add(&RESHAPE, Saves::NOTHING, |b| [b.upstream(0).reshape(b.input_spec(0).shape())]);
    rules.add(&BROADCAST_TO, Saves::NOTHING, |b| [b.take_upstream().into_sum_to(b.input_spec(0).shape())]);
    rules.add(&FLIP, Saves::NOTHING, |b| [b.upstream(0).flip(b.attrs().ints("axes"))]);
    rules.add(&CONTIGUOUS, Saves::NOTHING, |b| [b.take_upstream()]);
    rules.add(&CAST, Saves::NOTHING, |b| {
        let (g, dtype) = (b.take_upstream(), b.input_spec(0).dtype());
        [if g.dtype().is_complex() && dtype.is_real() { g.real() } else { g }.into_dtype(dtype)]
    });
    rules.add(&PERMUTE, Saves::NOTHING, |b| {
        let order = permutation(b.attrs(), b.input_spec(0).rank())?;
        let mut inverse: Vec<usize> = (0..order.len()).collect();
        inverse.sort_by_key(|&axis| order[axis]);
        Ok([b.upstream(0).permute(inverse)])
    });
}
