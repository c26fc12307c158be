//! Connectionist temporal classification.

use super::reduction::Reduction;
use super::{Operand, or_refuse, same_float};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor};

const NEVER: f64 = f64::NEG_INFINITY;

impl Tensor {
    /// The CTC loss: minus the log-probability of all the ways in which a sequence spells its target. As in PyTorch,
    /// each loss is divided by its target's length before the mean is taken.
    ///
    /// These log-probabilities are `[batch, time, classes]`, and class 0 is the blank. `targets` is `[batch, labels]`,
    /// and both lengths are `[batch]`. What lies past a length may be anything. A target that cannot be spelt in the
    /// time has an infinite loss, and a gradient of zero.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (even, one) = (Tensor::zeros([1, 2, 2], DType::F64).log_softmax(-1), Tensor::new([1]));
    /// let loss = even.ctc_loss(Tensor::new([[1]]), Tensor::new([2]), one); // "1-", "-1" and "11"
    /// assert!((loss.item::<f64>() + 0.75f64.ln()).abs() < 1e-12);
    /// ```
    ///
    /// # Panics
    /// If the shapes or dtypes do not fit, a length is out of range, or a label is the blank or no class.
    #[track_caller]
    pub fn ctc_loss(&self, targets: impl Operand, lengths: impl Operand, target_lengths: impl Operand) -> Tensor {
        self.ctc_loss_with(targets, lengths, target_lengths, Reduction::Mean)
    }

    /// [`ctc_loss`](Self::ctc_loss) with another reduction, which does not divide by the targets' lengths.
    ///
    /// # Panics
    /// As `ctc_loss` does.
    #[track_caller]
    pub fn ctc_loss_with(
        &self,
        targets: impl Operand,
        lengths: impl Operand,
        target_lengths: impl Operand,
        reduction: Reduction,
    ) -> Tensor {
        let (targets, lengths) = (targets.into_input(DType::I64), lengths.into_input(DType::I64));
        let counts = target_lengths.into_input(DType::I64);
        let given = [self, &targets, &lengths, &counts];
        let mut losses = or_refuse("CtcLoss", &given, losses(given));
        if reduction == Reduction::Mean {
            losses = &losses / counts.maximum(1).cast(losses.dtype());
        }
        reduction.apply(losses, self.dtype())
    }
}

#[track_caller]
fn losses([log_probs, targets, lengths, counts]: [&Tensor; 4]) -> Result<Tensor> {
    same_float(&[log_probs.spec()])?;
    ensure!(
        log_probs.rank() == 3 && log_probs.shape()[2] > 1,
        "it needs [batch, time, classes], with a class beside the blank"
    );
    let [batch, time, classes] = log_probs.dims();
    ensure!(
        [targets, lengths, counts].iter().all(|it| it.dtype().is_integer()),
        "targets and lengths must be integers"
    );
    ensure!(targets.rank() == 2 && targets.shape()[0] == batch, "the targets must be [{batch}, labels]");
    ensure!(lengths.shape() == [batch] && counts.shape() == [batch], "the lengths must have the shape [{batch}]");
    let labels = targets.shape()[1];
    let lengths = lengths.check_range(0.0, time as f64, "lengths")?.cast(DType::I64).unsqueeze(1);
    let counts = counts.check_range(0.0, labels as f64, "target lengths")?.cast(DType::I64).unsqueeze(1);
    let targets = targets.positions(labels).lt(&counts).select(targets.cast(DType::I64), 1);
    let targets = targets.check_range(1.0, classes as f64 - 1.0, "targets")?;

    // A way through the sequence visits the states in order: a blank before each label, and one at the end.
    let states = 2 * labels + 1;
    let path = targets.unsqueeze(2).pad([[0, 0], [0, 0], [1, 0]], 0).flatten(1..).pad([[0, 0], [0, 1]], 0);
    let may_skip = path.ne(path.pad([[0, 0], [2, 0]], 0).narrow(1, 0, states));
    let is_real = log_probs.positions(time).lt(lengths).unsqueeze(2);
    let scores = log_probs.widened().gather(path.unsqueeze(1).broadcast_to([batch, time, states]), 2);
    let (scores, state) = (is_real.select(scores, 0.0), log_probs.positions(states));

    let start = state.eq(0).select(Tensor::scalar(0.0, scores.dtype()), NEVER);
    let mut reached = start.broadcast_to([batch, states]);
    for (scores, is_real) in scores.unstack(1).into_iter().zip(is_real.unstack(1)) {
        let earlier = reached.pad([[0, 0], [2, 0]], NEVER);
        let ways =
            [reached.clone(), earlier.narrow(1, 1, states), may_skip.select(earlier.narrow(1, 0, states), NEVER)];
        reached = is_real.select(Tensor::stack(&ways, 0).logsumexp(0) + scores, reached);
    }
    let from_end = counts * 2 - state;
    Ok(-from_end.eq(0).logical_or(from_end.eq(1)).select(reached, NEVER).logsumexp(1))
}
