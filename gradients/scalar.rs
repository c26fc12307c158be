use super::{Rules, Saves};
use crate::error::Result;
use crate::scalar::ScalarOp;
use crate::scalar::op::SCALAR_FUNCTION;

pub(super) fn register(rules: &mut Rules) {
    // A call is a derivative of the function, contracted with a vector on every side but one. The upstream gradient
    // fills that side, and the gradient for an input leaves that input's side open.
    rules.add(&SCALAR_FUNCTION, Saves::INPUTS, |b| {
        let is_seeded = b.attrs().bool("seeded");
        let mut vectors: Vec<_> = (1..b.input_count()).map(|index| (Some(index), b.input(index))).collect();
        vectors.insert(if is_seeded { vectors.len() } else { 0 }, (None, b.upstream(0)));
        let gradient = |input| {
            let mut rest = vectors.iter().filter(|vector| vector.0 != Some(input)).map(|vector| vector.1);
            let seed = if vectors[0].0 == Some(input) { None } else { rest.next() };
            ScalarOp::derivative(b.attrs(), b.input(0), seed, &rest.collect::<Vec<_>>())
        };
        (0..b.input_count())
            .map(|input| b.wants(input).then(|| gradient(input)).transpose())
            .collect::<Result<Vec<_>>>()
    });
}
