//! One step from several batches.

use super::Loss;
use super::metrics::examples_in;
use super::outcome::Outcome;
use crate::{DType, Gradients, Reduction, Result, Tensor, Variable, no_grad};

/// What `work` would give for all the batches as one.
pub(super) fn as_one(batches: &[&[Tensor]], work: &dyn Fn(&[Tensor]) -> Result<Outcome>) -> Result<Outcome> {
    let mut sums: Option<Sums> = None;
    for batch in batches {
        let outcome = work(batch)?;
        no_grad(|| sums.get_or_insert_with(|| Sums::like(&outcome)).add(outcome, examples_in(batch) as f64));
    }
    Ok(no_grad(|| sums.expect("a step has a batch").into_outcome()))
}

/// Weighted sums over the batches so far.
struct Sums {
    /// `Sum` for a loss that adds up, `Mean` for one over the labels that count, and `None` for one over rows.
    reduction: Option<Reduction>,
    rows: f64,
    weight: Tensor,
    loss: Tensor,
    /// Each with the number of rows that it was reported for.
    metrics: Vec<(String, Tensor, f64)>,
    /// A parameter that only some batches used has a gradient of zero in the others.
    gradients: Gradients,
}

impl Sums {
    fn like(first: &Outcome) -> Self {
        let stated = first.loss.is_sum.then_some(Reduction::Sum);
        let reduction = stated.or(first.tally.reduction).or(first.tally.row_of_loss.map(|_| Reduction::Mean));
        let (weight, loss) = (Tensor::new(0.0), Tensor::new(0.0));
        Self { reduction, rows: 0.0, weight, loss, metrics: vec![], gradients: Gradients::default() }
    }

    fn add(&mut self, Outcome { loss, gradients, tally }: Outcome, rows: f64) {
        let weight = match (self.reduction, tally.means.zip(tally.row_of_loss)) {
            (Some(Reduction::Sum), _) => Tensor::new(1.0),
            (Some(Reduction::Mean), Some((means, row))) => means.at((row, 1)),
            // Its loss has other terms than the first had, so its rows count as the earlier ones did.
            (Some(Reduction::Mean), None) => &self.weight * (rows / self.rows),
            _ => Tensor::new(rows),
        };
        self.loss += loss.value.cast(DType::F64) * &weight;
        for (name, value) in loss.metrics {
            match self.metrics.iter_mut().find(|metric| metric.0 == name) {
                Some((_, sum, covered)) => (*sum, *covered) = (&*sum + value * rows, *covered + rows),
                None => self.metrics.push((name, value * rows, rows)),
            }
        }
        // Halves would lose the later batches to rounding.
        let terms = gradients.map(|gradient| gradient.widened() * weight.cast(gradient.dtype().widened()));
        self.gradients = std::mem::take(&mut self.gradients).into_iter().chain(terms).collect();
        self.weight += weight;
        self.rows += rows;
    }

    fn into_outcome(self) -> Outcome {
        let total = if self.reduction == Some(Reduction::Sum) { Tensor::new(1.0) } else { self.weight };
        let mean = |entry: (String, Variable, Tensor)| {
            let (dtype, divisor) = (entry.1.dtype(), total.cast(entry.2.dtype()));
            Gradients::from_iter([entry]).map(|sum| (sum / &divisor).into_dtype(dtype))
        };
        let gradients = self.gradients.into_iter().flat_map(mean).collect();
        let metrics = self.metrics.into_iter().map(|(name, sum, rows)| (name, sum / rows)).collect();
        Outcome { loss: Loss { metrics, ..Loss::new(self.loss / total) }, gradients, tally: Default::default() }
    }
}
