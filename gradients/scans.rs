use super::binary::share_of_exp;
use super::{Backward, Rules, Saves};
use crate::eager::{attrs, run};
use crate::ops::scans::*;
use crate::tensor::{DType, Tensor};

pub(super) fn register(rules: &mut Rules) {
    rules.add(&CUMSUM, Saves::NOTHING, |b| [b.upstream(0).flip(axis(b)).cumsum(axis(b)).flip(axis(b))]);
    rules.add(&CUMPROD, Saves::INPUTS, |b| {
        // In f64, since either factor may lie far outside the range of their product.
        let [g, x] = [b.upstream(0).clone(), b.input(0).conj()].map(Tensor::into_widest);
        [(carried_back(&g, &x, axis(b)) * previous(&x.cumprod(axis(b)), 1.0, axis(b))).into_dtype(b.input(0).dtype())]
    });
    rules.add(&LOGCUMSUMEXP, Saves::INPUTS, |b| {
        // In f64, since the shares come from differences of results, which may be far larger.
        let [g, x] = [b.upstream(0), b.input(0)].map(|it| it.clone().into_dtype(DType::F64));
        let before = previous(&x.logcumsumexp(axis(b)), f64::NEG_INFINITY, axis(b));
        let carried = carried_back(&g, &share_of_exp(&before, &x), axis(b));
        [(carried * share_of_exp(&x, &before)).into_dtype(b.input(0).dtype())]
    });
    rules.add(&RECURRENCE, [Saves::input(1), Saves::input(1) | Saves::OUTPUTS], |b| {
        let dx = carried_back(b.upstream(0), &b.input(1).conj(), axis(b));
        let dlinks = b.if_wanted(1, || &dx * previous(&b.output(0).conj(), 0.0, axis(b)));
        [Some(dx), dlinks]
    });
}

fn axis(b: &Backward) -> isize {
    b.attrs().int("axis") as isize
}

/// `r[i] = g[i] + links[i + 1] · r[i + 1]`.
fn carried_back(g: &Tensor, links: &Tensor, axis: isize) -> Tensor {
    let links = previous(&links.flip(axis), 0.0, axis);
    run(&RECURRENCE, [g.flip(axis).into(), links.into()], attrs!(axis = axis)).flip(axis)
}

/// Each element's predecessor along an axis, with `first` for the one that has none.
pub(super) fn previous(x: &Tensor, first: f64, axis: isize) -> Tensor {
    if x.rank() == 0 || x.numel() == 0 {
        return x.full_like(first);
    }
    let mut widths = vec![[0, 0]; x.rank()];
    widths[axis.rem_euclid(x.rank() as isize) as usize] = [1, -1];
    x.pad(widths, first)
}
