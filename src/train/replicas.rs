//! Keeps the replicas of a training run in step: the same weights, the same decisions, and one checkpoint.

use super::checkpoint::Variables;
use crate::device::{Device, DeviceScope, ReplicaGroup};
use crate::{Code, DType, Error, Result, Tensor, Variable, no_grad};

/// With no group, every method does what one process would.
#[derive(Default)]
pub(super) struct Replicas {
    pub(super) group: Option<ReplicaGroup>,
}

impl Replicas {
    /// Whether this is the process that shows progress and holds the checkpoint.
    pub(super) fn leads(&self) -> bool {
        self.group.as_ref().is_none_or(|group| group.rank() == 0)
    }

    /// Lets the user's code mix its own tensors with the weights, while those are on a parallel device.
    pub(super) fn scope(&self) -> Option<DeviceScope> {
        self.parallel().map(|group| group.device().scope())
    }

    /// Gives every replica the leader's values, until the result is dropped.
    pub(super) fn spread(&self, variables: Vec<(String, Variable)>) -> Result<Option<Spread>> {
        if let Some(group) = self.processes() {
            for (name, variable) in &variables {
                follow_first(group, variable).map_err(|error| error.context(format_args!("sharing `{name}`")))?;
            }
        }
        self.place(variables)
    }

    /// Keeps variables on the parallel device, if there is one, until the result is dropped.
    pub(super) fn place(&self, mut variables: Vec<(String, Variable)>) -> Result<Option<Spread>> {
        let Some(group) = self.parallel() else { return Ok(None) };
        variables.retain(|(_, variable)| variable.device() != *group.device());
        let homes = variables.iter().map(|(_, variable)| (variable.clone(), variable.device())).collect();
        group.device().place(&Variables(variables))?;
        Ok(Some(Spread { group: group.clone(), homes }))
    }

    /// Fails in every process if it failed in any, so that none is left waiting for another.
    pub(super) fn agree<T>(&self, result: Result<T>) -> Result<T> {
        let Some(group) = self.processes() else { return result };
        let error = result.as_ref().err();
        // A step that fails with this code is run again to find the cause, which all must do together.
        let invalid = error.is_some_and(|error| error.code() == Code::InvalidArgument);
        let verdicts = group.all_gather(&Tensor::new([error.is_some(), invalid]))?.to_vec::<bool>();
        let Some(rank) = verdicts.iter().step_by(2).position(|&failed| failed) else { return result };
        let message = self.share(error.map_or("", Error::message), rank)?;
        let code = match error.filter(|_| rank == group.rank()) {
            Some(own) => own.code(),
            None if verdicts[2 * rank + 1] => Code::InvalidArgument,
            None => Code::Aborted,
        };
        Err(Error::new(code, format!("on rank {rank}: {message}")))
    }

    /// For each flag, whether any process has set it.
    pub(super) fn any(&self, flags: Vec<bool>) -> Result<Vec<bool>> {
        let Some(group) = self.processes() else { return Ok(flags) };
        Ok(group.all_reduce(&Tensor::from(flags).cast(DType::I32))?.gt(0).to_vec())
    }

    /// Whether every process has these same numbers.
    pub(super) fn all_have(&self, numbers: [i64; 2]) -> Result<bool> {
        let Some(group) = self.processes() else { return Ok(true) };
        Ok(group.all_gather(&Tensor::new(numbers))?.to_vec::<i64>().chunks(2).all(|theirs| theirs == numbers))
    }

    /// Each number's sum over the processes.
    pub(super) fn total(&self, numbers: Vec<f64>) -> Result<Vec<f64>> {
        let Some(group) = self.processes() else { return Ok(numbers) };
        Ok(group.all_reduce(&Tensor::from(numbers))?.to_vec())
    }

    /// The text that one process has.
    pub(super) fn share(&self, text: &str, rank: usize) -> Result<String> {
        let Some(group) = self.processes() else { return Ok(text.to_owned()) };
        let mut bytes = text.as_bytes().to_vec();
        bytes.resize(group.broadcast(&Tensor::new(bytes.len() as i64), rank)?.item::<i64>() as usize, 0);
        Ok(String::from_utf8_lossy(&group.broadcast(&Tensor::from(bytes), rank)?.to_vec::<u8>()).into_owned())
    }

    fn parallel(&self) -> Option<&ReplicaGroup> {
        self.group.as_ref().filter(|group| *group.device() != Device::cpu(0))
    }

    fn processes(&self) -> Option<&ReplicaGroup> {
        self.group.as_ref().filter(|group| group.local_replicas().len() < group.size())
    }
}

/// Sets each replica's value to that of the first.
pub(super) fn follow_first(group: &ReplicaGroup, variable: &Variable) -> Result<()> {
    no_grad(|| group.broadcast(&variable.read(), 0).map(|value| variable.assign(value)))
}

/// Variables on a parallel device, which go back to where they were when it is dropped.
pub(super) struct Spread {
    group: ReplicaGroup,
    homes: Vec<(Variable, Device)>,
}

impl Drop for Spread {
    fn drop(&mut self) {
        for (variable, home) in &self.homes {
            let alone = Variables(vec![(String::new(), variable.clone())]);
            // If a device has failed, the others still have the value. If it is the home, main memory must do.
            if home.place(&alone).is_err() {
                _ = follow_first(&self.group, variable);
                _ = home.place(&alone).or_else(|_| Device::cpu(0).place(&alone));
            }
        }
    }
}
