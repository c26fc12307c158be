use super::{Rules, Saves};
use crate::eager::{attrs, run};
use crate::ops::fourier::*;

pub(super) fn register(rules: &mut Rules) {
    rules.add(&FFT, Saves::NOTHING, |b| {
        [run(&FFT, [b.take_upstream().into()], b.attrs().clone().with("inverse", !b.attrs().bool("inverse")))]
    });
    rules.add(&RFFT, Saves::NOTHING, |b| {
        let shape = b.input_spec(0).shape();
        let length = shape[halved_axis(shape, b.attrs().ints("axes"))?] as i64;
        Ok([run(&IRFFT, [b.take_upstream().into()], b.attrs().clone().with("length", length))])
    });
    rules.add(&IRFFT, Saves::NOTHING, |b| {
        let attrs = attrs!(axes = b.attrs().ints("axes"), normalized = b.attrs().bool("normalized"));
        [run(&RFFT, [b.take_upstream().into()], attrs)]
    });
}
