use super::{Contribution, Rules, Saves};
use crate::eager::{run, try_run};
use crate::ops::indexing::*;
use crate::ops::scatter::SCATTER_MAX;
use crate::tensor::Tensor;

pub(super) fn register(rules: &mut Rules) {
    rules.none(&[&ONE_HOT], "its input is a position");
    for (read, add) in [(&TAKE, &TAKE_ADD), (&GATHER, &SCATTER_ADD)] {
        rules.add(read, Saves::input(1), move |b| {
            let (g, indices, axis) = (b.take_upstream(), b.input(1).clone(), b.attrs().clone());
            let dx =
                Contribution::added(g, move |total, g| try_run(add, [total.into(), indices.into(), g.into()], axis));
            [dx, Contribution::NONE]
        });
        rules.add(add, [Saves::NOTHING, Saves::input(1)], move |b| {
            let g = b.upstream(0);
            [Some(g.clone()), None, b.if_wanted(2, || run(read, [g.into(), b.input(1).into()], b.attrs().clone()))]
        });
    }
    rules.add(&SCATTER_MAX, Saves::INPUTS | Saves::OUTPUTS, |b| {
        let (indices, axis, largest) = (b.input(1), b.attrs().int("axis") as isize, b.output(0));
        let wins = |x: &Tensor, largest: &Tensor| x.eq(largest).logical_or(x.is_nan());
        let (own_wins, value_wins) = (wins(b.input(0), largest), wins(b.input(2), &largest.gather(indices, axis)));
        let g = b.upstream(0).widened();
        let share = &g / own_wins.cast(g.dtype()).scatter_add(indices, value_wins.cast(g.dtype()), axis);
        [
            b.if_wanted(0, || own_wins.select(&share, 0.0).into_dtype(largest.dtype())),
            None,
            b.if_wanted(2, || value_wins.select(share.gather(indices, axis), 0.0).into_dtype(largest.dtype())),
        ]
    });
}
