//! Groups of replicas, and the ops that span them.

use std::fmt;
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use super::Device;
use super::guarded::guarded;
use super::parallel::components_of;
use crate::eager::Scope;
use crate::eager::facts::{AxisMap, Crossing};
use crate::eager::{AttrType, Attrs, Batch, Call, Op, attrs, define_ops, try_run};
use crate::error::{Result, ensure, error};
use crate::ops::batching::Batched;
use crate::tensor::{DType, Spec, Tensor};

const ATTRS: &[(&str, AttrType)] = &[("group", AttrType::Object), ("root", AttrType::Int)];
const GROUP: &[(&str, AttrType)] = ATTRS.split_at(1).0;

define_ops!(
    // They are stateful because every rank must make the same calls in the same order.
    pub(crate) static ALL_REDUCE: Op = Op::new("AllReduce", 1..=1, infer_reduce, exchange)
        .with_attrs(GROUP)
        .stateful()
        .portable()
        .with_axes(AxisMap::Leading(0))
        .crossing_devices(Crossing::AndBack)
        .on_host();

    pub(crate) static ALL_GATHER: Op = Op::new("AllGather", 1..=1, infer_gather, exchange)
        .with_attrs(GROUP)
        .stateful()
        .portable()
        .with_axes(AxisMap::Indivisible)
        .with_batching(gather_batch)
        .crossing_devices(Crossing::AndBack)
        .on_host();

    pub(crate) static BROADCAST: Op = Op::new("Broadcast", 1..=1, infer_broadcast, exchange)
        .with_attrs(ATTRS)
        .stateful()
        .portable()
        .with_axes(AxisMap::Leading(0))
        .crossing_devices(Crossing::AndBack)
        .on_host();
);

/// Copies of one computation that run in step: the components of a parallel device, or the processes of an MPI job.
/// Code that is written for one kind runs on the other. Clones are cheap.
///
/// Each tensor has a value for each replica. The gradient of a target is that of its sum over all the replicas.
///
/// ```
/// use gradtape::device::{Device, ReplicaGroup};
/// use gradtape::prelude::*;
///
/// let group = ReplicaGroup::parallel(&[Device::cpu(0), Device::cpu(1)])?;
/// let x = group.pack(&[Tensor::new([1.0, 2.0]), Tensor::new([3.0, 4.0])])?;
/// assert_eq!(group.unpack(&x.square())?, [Tensor::new([1.0, 4.0]), Tensor::new([9.0, 16.0])]);
/// assert_eq!(group.all_reduce(&x)?.to_vec::<f64>(), [4.0, 6.0]);
/// # Ok::<(), gradtape::Error>(())
/// ```
#[derive(Clone)]
pub struct ReplicaGroup {
    pub(super) device: Device,
    pub(super) size: usize,
    pub(super) local: Range<usize>,
    pub(super) transport: Arc<dyn Transport>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Collective {
    AllReduce,
    AllGather,
    Broadcast { root: usize },
}

/// What carries values between replicas.
pub(super) trait Transport: Send + Sync + RefUnwindSafe {
    /// The result that all replicas get, given the values of the local ones. All are on one device: main memory,
    /// unless the replicas are devices that compile.
    fn exchange(&self, collective: Collective, local: Vec<Tensor>, result: &Spec) -> Result<Tensor>;
}

struct InProcess;

impl Transport for InProcess {
    fn exchange(&self, collective: Collective, mut local: Vec<Tensor>, result: &Spec) -> Result<Tensor> {
        Ok(match collective {
            Collective::AllReduce => local.iter().map(Tensor::widened).sum::<Tensor>().into_dtype(result.dtype()),
            Collective::AllGather => Tensor::stack(&local, 0),
            Collective::Broadcast { root } => local.swap_remove(root),
        })
    }
}

impl ReplicaGroup {
    /// A replica on each of these devices, joined in a new parallel device called `PARALLEL:N`.
    ///
    /// An op on that device runs on all components at once, and if one fails the others are cancelled. A tensor that
    /// is copied to it is repeated in each component, and one can be copied or read from it only if they all agree.
    ///
    /// # Errors
    /// `InvalidArgument` if there are no devices, or one is repeated or is itself parallel.
    pub fn parallel(devices: &[Device]) -> Result<Self> {
        let (device, size) = (Device::parallel(devices)?, devices.len());
        Ok(Self { device, size, local: 0..size, transport: Arc::new(InProcess) })
    }

    /// How many replicas there are, in all processes together.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The replicas that this process runs: all those of a parallel device, or under MPI the one that is its rank.
    pub fn local_replicas(&self) -> Range<usize> {
        self.local.clone()
    }

    /// The number of this process: its MPI rank, or 0 for a parallel device.
    pub fn rank(&self) -> usize {
        self.local.start
    }

    /// The parallel device, or under MPI this process's `CPU:0`.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// One tensor from a component for each [local replica](Self::local_replicas), copied to its device if need be.
    ///
    /// # Errors
    /// `InvalidArgument` if there are too few or too many, or, naming each, if their shapes or dtypes differ.
    #[track_caller]
    pub fn pack(&self, components: &[impl AsRef<Tensor>]) -> Result<Tensor> {
        if self.is_parallel() {
            return self.device.pack(components);
        }
        ensure!(components.len() == 1, "there are {} components, but this process has 1 replica", components.len());
        Ok(components[0].as_ref().clone())
    }

    /// The component of each [local replica](Self::local_replicas), on its own device.
    ///
    /// # Errors
    /// If the tensor is elsewhere, and cannot be copied to the parallel device.
    #[track_caller]
    pub fn unpack(&self, tensor: &Tensor) -> Result<Vec<Tensor>> {
        if self.is_parallel() { self.device.unpack(tensor) } else { Ok(vec![tensor.clone()]) }
    }

    /// Gives each replica the sum of all their values.
    ///
    /// # Errors
    /// `InvalidArgument` for bools. Under MPI, `Aborted` if another rank has left the job, and `FailedPrecondition` if
    /// one is in another collective or has another shape or dtype.
    #[track_caller]
    pub fn all_reduce(&self, tensor: &Tensor) -> Result<Tensor> {
        self.run(&ALL_REDUCE, tensor, attrs!())
    }

    /// Gives each replica all their values, stacked along a new first axis.
    ///
    /// # Errors
    /// Under MPI, as for [`all_reduce`](Self::all_reduce).
    #[track_caller]
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        self.run(&ALL_GATHER, tensor, attrs!())
    }

    /// Gives each replica the value of replica `root`.
    ///
    /// # Errors
    /// `InvalidArgument` if there is no such replica; under MPI, as for [`all_reduce`](Self::all_reduce).
    #[track_caller]
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        self.run(&BROADCAST, tensor, attrs!(root = root))
    }

    /// For each replica, `value` of its number.
    #[track_caller]
    pub(crate) fn for_each_replica(&self, value: impl FnMut(usize) -> Tensor) -> Result<Tensor> {
        self.pack(&self.local_replicas().map(value).collect::<Vec<_>>())
    }

    pub(crate) fn in_attrs(attrs: &Attrs) -> Result<&Self> {
        attrs.object("group").ok_or_else(|| error!(InvalidArgument, "the attribute `group` must be a `ReplicaGroup`"))
    }

    fn is_parallel(&self) -> bool {
        self.device.components().is_some()
    }

    #[track_caller]
    fn run(&self, op: &'static Op, tensor: &Tensor, attrs: Attrs) -> Result<Tensor> {
        let tensor = if self.is_parallel() { &tensor.try_to_device(&self.device)? } else { tensor };
        try_run(op, [tensor.into()], attrs.with("group", Arc::new(self.clone())))
    }
}

impl fmt::Debug for ReplicaGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ReplicaGroup");
        fields.field("device", &self.device).field("size", &self.size).field("local", &self.local).finish()
    }
}

fn infer_reduce(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    ensure!(inputs[0].dtype() != DType::Bool, "bools cannot be added: `cast` first");
    Ok(vec![inputs[0].clone()])
}

fn infer_gather(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    Ok(vec![inputs[0].with_shape([&[ReplicaGroup::in_attrs(attrs)?.size], inputs[0].shape()].concat())])
}

fn gather_batch(batch: &mut Batch) -> Batched {
    Ok(Some(vec![batch.run(batch.attrs())?[0].transpose(0, 1)]))
}

fn infer_broadcast(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (root, size) = (attrs.int("root"), ReplicaGroup::in_attrs(attrs)?.size);
    ensure!((0..size as i64).contains(&root), "the root is replica {root}, but there are {size}");
    Ok(vec![inputs[0].clone()])
}

fn exchange(call: &mut Call) -> Result<Vec<Tensor>> {
    let _unscoped = Scope::enter(None);
    let group = ReplicaGroup::in_attrs(call.attrs)?;
    let collective = match call.op {
        op if *op == ALL_REDUCE => Collective::AllReduce,
        op if *op == ALL_GATHER => Collective::AllGather,
        _ => Collective::Broadcast { root: call.attrs.int("root") as usize },
    };
    let device = if group.is_parallel() { group.device.clone() } else { call.input(0).device() };
    let components = components_of(&device.import(call.input(0))?);
    ensure!(components.len() == group.local.len(), "the tensor is on {device}, which is not part of the group");
    let peers = group.device.components().filter(|_| group.device.compiles());
    if let (Collective::AllReduce, Some(peers)) = (collective, peers)
        && let Some(sums) = reduced_by_devices(peers, &components)?
    {
        return Ok(vec![device.wrap(Box::new(sums), &call.outputs[0])?]);
    }
    let meeting_place = peers.map_or_else(|| Device::cpu(0), |peers| peers[0].clone());
    let local = components.iter().map(|x| meeting_place.import(x)).collect::<Result<_>>()?;
    Ok(vec![device.import(&group.transport.exchange(collective, local, &call.outputs[0])?)?])
}

/// The sum on each of the devices, if they can [make it themselves](super::CustomDevice::all_reduce).
fn reduced_by_devices(devices: &[Device], parts: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
    let drivers: Vec<_> = devices.iter().map(|device| &*device.0.driver).collect();
    let Some(sums) = guarded(|| drivers[0].sum_among(&drivers, parts))? else { return Ok(None) };
    ensure!(sums.len() == devices.len(), "`all_reduce` returned {} buffers for {} devices", sums.len(), devices.len());
    devices.iter().zip(sums).map(|(device, sum)| device.wrap(sum, parts[0].spec()).map(Some)).collect()
}
