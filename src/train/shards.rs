//! Shares a batch among replicas, and averages what they compute from it.

use std::ops::Range;

use super::outcome::Outcome;
use super::replicas::{Replicas, follow_first};
use super::weighing::{Round, Weighing, by_rows, weigh};
use super::{Loss, invalid};
use crate::device::ReplicaGroup;
use crate::{DType, Gradients, Module, Result, Rollback, Tensor, Variable, no_grad};

/// The elements that are averaged in one exchange: enough to hide its latency, few enough to copy.
const BUCKET: usize = 4 << 20;

/// One batch for the replicas.
pub(super) struct Job<'a> {
    pub(super) model: &'a dyn Module,
    pub(super) batch: &'a [Tensor],
    /// All that the work may change.
    pub(super) state: &'a [(String, Variable)],
    pub(super) is_training: bool,
    pub(super) work: Work<'a>,
}

/// What a replica computes from its shard and, in a second run, from the whole batch's means.
type Work<'a> = &'a dyn Fn(&[Tensor], Option<&Tensor>) -> Result<Outcome>;

/// Each round's outcome, and a tensor of its replicas' weights.
type Weighted<'a> = Vec<(&'a Outcome, Tensor)>;

impl Replicas {
    /// What the work would give for the whole batch. Each replica draws its own numbers, and in the end takes the
    /// first one's values of all that the work has changed.
    pub(super) fn average(&self, group: &ReplicaGroup, job: &Job) -> Result<Outcome> {
        let changeable: Vec<_> = job.state.iter().map(|it| &it.1).filter(|variable| !variable.is_trainable()).collect();
        let before = Rollback::new(changeable.iter().copied());
        let run = |wholes: &[Tensor]| {
            let round = |(index, (shard, shares)): (usize, (Vec<Tensor>, Vec<f64>))| {
                before.restore();
                changeable.iter().filter(|it| it.is_generator()).try_for_each(|state| diverge(group, state))?;
                Ok(Round { outcome: (job.work)(&shard, wholes.get(index))?, shares })
            };
            let dealt = deal(group, job.batch);
            self.agree(dealt.and_then(|dealt| dealt.into_iter().enumerate().map(round).collect::<Result<Vec<_>>>()))
        };
        let (mut rounds, mut tally) = (run(&[])?, Default::default());
        let weights = match weigh(self, group, &rounds, &mut tally)? {
            Weighing::By(weights) => weights,
            Weighing::Again(wholes) => {
                rounds.clear();
                rounds = run(&wholes)?;
                by_rows(&rounds)
            }
        };

        let differs = |variable: &&Variable| {
            let was_changed = rounds.iter().any(|round| round.outcome.tally.changed.contains(&variable.id()));
            was_changed || variable.is_generator() || (job.is_training && variable.is_buffer())
        };
        for (variable, differs) in changeable.iter().zip(self.any(changeable.iter().map(differs).collect())?) {
            if differs {
                follow_first(group, variable)?;
            }
        }
        before.commit();

        let (of_loss, of_rows) = (weighted(group, &rounds, weights)?, weighted(group, &rounds, by_rows(&rounds))?);
        let gradients = no_grad(|| self.mean_gradients(group, job.model, &of_loss))?;
        Ok(Outcome { loss: no_grad(|| mean_loss(group, &of_loss, &of_rows))?, gradients, tally })
    }

    fn mean_gradients(&self, group: &ReplicaGroup, model: &dyn Module, rounds: &Weighted) -> Result<Gradients> {
        // A parameter that only some replicas used has a gradient of zero on the others.
        let variables = model.trainable_variables();
        let is_used = |variable| rounds.iter().any(|(round, _)| round.gradients.get(variable).is_some());
        let used = self.any(variables.iter().map(|(_, variable)| is_used(variable)).collect())?;
        let variables: Vec<_> = variables.iter().zip(used).filter_map(|(entry, used)| used.then_some(entry)).collect();

        let (mut means, mut filled) = (Vec::new(), 0);
        let buckets = variables.chunk_by(|(_, a), (_, b)| {
            filled += a.spec().numel();
            let fits = a.dtype() == b.dtype() && a.device() == b.device() && filled + b.spec().numel() <= BUCKET;
            filled *= usize::from(fits);
            fits
        });
        for bucket in buckets {
            let dtype = bucket[0].1.dtype();
            let wide = dtype.widened();
            let flat = weighted_sum(group, rounds, |round| {
                let gradient = |variable| round.gradients.get(variable).cloned();
                let parts = bucket.iter().map(|(_, v)| gradient(v).unwrap_or_else(|| v.read().zeros_like()));
                Tensor::concat(&parts.map(|part| part.reshape([-1])).collect::<Vec<_>>(), 0).cast(wide)
            })?;
            let sizes: Vec<_> = bucket.iter().map(|(_, variable)| variable.spec().numel()).collect();
            for ((name, variable), part) in bucket.iter().zip(flat.cast(dtype).split(sizes, 0)) {
                means.push((name.clone(), variable.clone(), part.reshape(variable.shape())));
            }
        }
        Ok(means.into_iter().collect())
    }
}

fn weighted<'a>(group: &ReplicaGroup, rounds: &'a [Round], weights: Vec<Vec<f64>>) -> Result<Weighted<'a>> {
    let pack = |weights: Vec<f64>| group.pack(&weights.into_iter().map(Tensor::new).collect::<Vec<_>>());
    rounds.iter().zip(weights).map(|(round, weights)| Ok((&round.outcome, pack(weights)?))).collect()
}

/// Metrics are means over rows, whatever the loss is.
fn mean_loss(group: &ReplicaGroup, of_loss: &Weighted, of_rows: &Weighted) -> Result<Loss> {
    let term = |((outcome, weight), (_, share)): (&(&Outcome, Tensor), &(&Outcome, Tensor))| {
        let figure = |value: &Tensor| value.cast(DType::F64).reshape([1]).to_device(group.device());
        let metrics = outcome.loss.metrics.iter().map(|(_, value)| figure(value) * share);
        Tensor::concat(&[figure(&outcome.loss.value) * weight].into_iter().chain(metrics).collect::<Vec<_>>(), 0)
    };
    let mut means = group.all_reduce(&of_loss.iter().zip(of_rows).map(term).sum())?.unstack(0).into_iter();
    let (value, names) = (means.next().expect("the loss comes first"), of_loss[0].0.loss.metrics.iter());
    Ok(Loss { metrics: names.map(|(name, _)| name.clone()).zip(means).collect(), ..Loss::new(value) })
}

fn weighted_sum(group: &ReplicaGroup, rounds: &Weighted, value: impl Fn(&Outcome) -> Tensor) -> Result<Tensor> {
    let term = |(outcome, weight): &(&Outcome, Tensor)| {
        let value = value(outcome);
        let weight = weight.cast(value.dtype());
        value * weight
    };
    group.all_reduce(&rounds.iter().map(term).sum())
}

/// Gives each replica a generator of its own, by moving its key far from the small seeds that other generators have.
fn diverge(group: &ReplicaGroup, state: &Variable) -> Result<()> {
    let offset = |replica: usize| Tensor::new([(replica as i64).wrapping_mul(0x1E37_79B9_7F4A_7C15), 0]);
    state.assign_add(group.pack(&group.local_replicas().map(offset).collect::<Vec<_>>())?);
    Ok(())
}

/// The local replicas' shards and their shares of the rows, in rounds.
///
/// The components of a tensor have one shape, and a padding row would spoil the mean of the rows beside it. So shards
/// of each length get a round, in which the other replicas are padded whole, with the first rows at a weight of zero.
/// The first replica's turn comes last, so that its buffers end with its own shard.
fn deal(group: &ReplicaGroup, batch: &[Tensor]) -> Result<Vec<(Vec<Tensor>, Vec<f64>)>> {
    let rows = batch.first().and_then(|tensor| tensor.shape().first().copied()).unwrap_or(0);
    if rows == 0 || batch.iter().any(|tensor| tensor.shape().first() != Some(&rows)) {
        let specs: Vec<_> = batch.iter().map(Tensor::spec).collect();
        return Err(invalid(format!(
            "replicas share a batch along a first axis that all of it has, but it is {specs:?}"
        )));
    }
    let shards: Vec<_> = group.local_replicas().map(|replica| shard(rows, group.size(), replica)).collect();
    let mut lengths: Vec<_> = shards.iter().rev().map(Range::len).filter(|&length| length > 0).collect();
    lengths.dedup();
    if lengths.is_empty() {
        lengths.push(shard(rows, group.size(), 0).len());
    }
    let round = |length: usize| {
        let starts: Vec<_> = shards.iter().map(|shard| (shard.len() == length).then_some(shard.start)).collect();
        let pack = |component: &dyn Fn(Option<usize>) -> Tensor| {
            group.pack(&starts.iter().map(|&start| component(start)).collect::<Vec<_>>())
        };
        let shard = batch.iter().map(|tensor| {
            // Cut where the batch is, and not on every component of a parallel device.
            let _here = tensor.device().scope();
            pack(&|start| tensor.narrow(0, start.unwrap_or(0), length))
        });
        let shares = starts.iter().map(|start| start.map_or(0.0, |_| length as f64 / rows as f64));
        Ok((shard.collect::<Result<_>>()?, shares.collect()))
    };
    lengths.into_iter().map(round).collect()
}

/// One replica's rows, the longest first. Some get none before any gets only one, which batch normalisation refuses.
fn shard(rows: usize, replicas: usize, replica: usize) -> Range<usize> {
    let busy = replicas.min(rows / 2).max(1);
    let start = |replica: usize| (rows / busy * replica + (rows % busy).min(replica)).min(rows);
    start(replica)..start(replica + 1)
}
