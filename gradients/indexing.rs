use super::{Contribution, Rules, Saves};
use crate::eager::{run, try_run};
use crate::ops::indexing::*;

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
}
