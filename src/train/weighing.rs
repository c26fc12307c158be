//! How much each shard's loss counts toward that of the whole batch.

use super::outcome::Outcome;
use super::replicas::Replicas;
use crate::device::{ReplicaGroup, Tally};
use crate::{Reduction, Result, Tensor};

/// What all local replicas computed at once, and the share of the batch's rows that each one had.
pub(super) struct Round {
    pub(super) outcome: Outcome,
    pub(super) shares: Vec<f64>,
}

pub(super) enum Weighing {
    /// For each round, the weight of each local replica's loss.
    By(Vec<Vec<f64>>),
    /// The loss has means over labels among other terms, so no weight is right for all of it. For each round, this is
    /// what [`Shard::enter`](crate::device::Shard::enter) needs for a second run, whose losses go by rows.
    Again(Vec<Tensor>),
}

/// One replica's mean over labels.
#[derive(Clone, Copy)]
struct Mean {
    value: f64,
    count: f64,
}

pub(super) fn by_rows(rounds: &[Round]) -> Vec<Vec<f64>> {
    rounds.iter().map(|round| round.shares.clone()).collect()
}

/// Also tells `whole_tally` what the loss is on the whole batch, if it is a sum or has means over labels.
pub(super) fn weigh(
    replicas: &Replicas,
    group: &ReplicaGroup,
    rounds: &[Round],
    whole_tally: &mut Tally,
) -> Result<Weighing> {
    let form = |Round { outcome: Outcome { loss, tally, .. }, .. }: &Round| {
        let reduction = if loss.is_sum { Some(Reduction::Sum) } else { tally.reduction };
        (reduction, tally.means.as_ref().map_or(0, |means| means.shape()[0]))
    };
    let (reduction, count) = form(&rounds[0]);
    if reduction == Some(Reduction::Sum) {
        whole_tally.reduction = reduction;
        let weights = |round: &Round| round.shares.iter().map(|&share| f64::from(share > 0.0)).collect();
        // The other processes make the same call, whatever their losses are.
        return replicas.all_have([-1, 0]).map(|_| Weighing::By(rounds.iter().map(weights).collect()));
    }
    // Where the number of means differs, they are those of single rows, and belong to no other shard's.
    let is_alike = rounds.iter().all(|round| form(round) == (reduction, count));
    let count = if is_alike { count } else { 0 };
    if !replicas.all_have([count as i64, i64::from(reduction.is_some())])? || count == 0 {
        return Ok(Weighing::By(by_rows(rounds)));
    }

    let means = rounds.iter().map(|round| means_of(group, round)).collect::<Result<Vec<_>>>()?;
    let sums = |index: usize| {
        let each = || means.iter().flatten().map(move |means| means[index]);
        [each().map(|mean| mean.value * mean.count).sum(), each().map(|mean| mean.count).sum()]
    };
    let totals = replicas.total((0..count).flat_map(sums).collect())?;
    let whole: Vec<_> = totals.chunks(2).map(|sums| Mean { value: sums[0] / sums[1], count: sums[1] }).collect();
    let figures = Tensor::from_vec(whole.iter().flat_map(|mean| [mean.value, mean.count]).collect(), [count, 2])?;
    (whole_tally.reduction, whole_tally.means) = (reduction, Some(figures));
    whole_tally.row_of_loss = rounds[0].outcome.tally.row_of_loss;
    let weight = |own: &[Mean], index: usize| own[index].count / whole[index].count;

    let mut shards = means.iter().flatten().zip(rounds.iter().flat_map(|round| &round.shares));
    let is_even = shards.all(|(own, share)| (0..count).all(|index| (weight(own, index) - share).abs() < 1e-12));
    if !replicas.any(vec![!is_even])?[0] {
        return Ok(Weighing::By(by_rows(rounds)));
    }
    if reduction.is_some() {
        return Ok(Weighing::By(means.iter().map(|round| round.iter().map(|own| weight(own, 0)).collect()).collect()));
    }
    let for_replica = |(own, &share): (&Vec<Mean>, &f64)| {
        let row = |index: usize| [whole[index].value, if share > 0.0 { weight(own, index) / share } else { 0.0 }];
        Tensor::from_vec((0..count).flat_map(row).collect(), [count, 2])
    };
    let for_round = |(means, round): (&Vec<Vec<Mean>>, &Round)| {
        group.pack(&means.iter().zip(&round.shares).map(for_replica).collect::<Result<Vec<_>>>()?)
    };
    Ok(Weighing::Again(means.iter().zip(rounds).map(for_round).collect::<Result<_>>()?))
}

/// Each local replica's means. One that was only padding counts nothing.
fn means_of(group: &ReplicaGroup, round: &Round) -> Result<Vec<Vec<Mean>>> {
    let Some(means) = &round.outcome.tally.means else { return Ok(Vec::new()) };
    let of_replica = |(figures, &share): (Tensor, &f64)| {
        let mean = |pair: &[f64]| {
            if share > 0.0 { Mean { value: pair[0], count: pair[1] } } else { Mean { value: 0.0, count: 0.0 } }
        };
        figures.to_vec::<f64>().chunks(2).map(mean).collect()
    };
    Ok(group.unpack(means)?.into_iter().zip(&round.shares).map(of_replica).collect())
}
