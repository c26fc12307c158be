//! One step from several batches.

use std::collections::HashMap;

use super::Loss;
use super::metrics::{LOSS, examples_in};
use super::outcome::Outcome;
use crate::{DType, Gradients, Result, Tensor, TensorId, Variable, no_grad};

/// What `work` would give for all the batches as one, if its loss is a mean over the rows.
pub(super) fn mean_over(batches: &[&[Tensor]], work: &dyn Fn(&[Tensor]) -> Result<Outcome>) -> Result<Outcome> {
    let examples: usize = batches.iter().map(|batch| examples_in(batch)).sum();
    let (mut figures, mut sums) = (Figures::default(), Sums::default());
    for batch in batches {
        let (Outcome { loss, gradients, .. }, share) = (work(batch)?, examples_in(batch) as f64 / examples as f64);
        no_grad(|| {
            figures.add(loss, share);
            sums.add(gradients, share);
        });
    }
    Ok(no_grad(|| Outcome { loss: figures.means(), gradients: sums.into_gradients(), tally: Default::default() }))
}

/// The loss and then each metric: its weighted sum, and the share of the examples that it was reported for.
#[derive(Default)]
struct Figures(Vec<(String, Tensor, f64)>);

impl Figures {
    fn add(&mut self, loss: Loss, share: f64) {
        for (name, value) in [(LOSS.to_owned(), loss.value)].into_iter().chain(loss.metrics) {
            let term = value.cast(DType::F64) * share;
            match self.0.iter_mut().find(|figure| figure.0 == name) {
                Some((_, sum, covered)) => (*sum, *covered) = (&*sum + term, *covered + share),
                None => self.0.push((name, term, share)),
            }
        }
    }

    fn means(self) -> Loss {
        let mut means = self.0.into_iter().map(|(name, sum, covered)| (name, sum / covered));
        let (_, value) = means.next().expect("the loss comes first");
        Loss { value, metrics: means.collect() }
    }
}

/// A parameter that only some batches used has a gradient of zero in the others.
#[derive(Default)]
struct Sums {
    sums: Vec<(String, Variable, Tensor)>,
    places: HashMap<TensorId, usize>,
}

impl Sums {
    fn add(&mut self, gradients: Gradients, share: f64) {
        for (name, variable, gradient) in gradients {
            // Halves would lose the later batches to rounding.
            let term = if gradient.dtype() == DType::F64 { gradient } else { gradient.cast(DType::F32) } * share;
            let place = *self.places.entry(variable.id()).or_insert(self.sums.len());
            match self.sums.get_mut(place) {
                Some((_, _, sum)) => *sum = term + &*sum,
                None => self.sums.push((name, variable, term)),
            }
        }
    }

    fn into_gradients(self) -> Gradients {
        let narrowed = |(name, variable, sum): (String, Variable, Tensor)| {
            let gradient = sum.cast(variable.dtype());
            (name, variable, gradient)
        };
        self.sums.into_iter().map(narrowed).collect()
    }
}
