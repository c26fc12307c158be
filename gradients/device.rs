use super::{Rules, Saves};
use crate::device::collectives::{ALL_GATHER, ALL_REDUCE, BROADCAST};
use crate::device::parallel::{PACK, UNPACK};
use crate::device::placement::TO_DEVICE;
use crate::device::{Device, ReplicaGroup};
use crate::eager::context::Modes;
use crate::tensor::Tensor;

pub(super) fn register(rules: &mut Rules) {
    rules.add(&TO_DEVICE, Saves::NOTHING, |b| {
        let (from, to) = (Device::in_attrs(b.attrs(), "from")?, Device::in_attrs(b.attrs(), "to")?);
        let mut g = b.take_upstream();
        if Modes::current().per_replica && (to.components().is_some() || from.components().is_some()) {
            return Ok([g]);
        }
        // A parallel device repeats what is copied in, and what is copied out is the mean of its equal components.
        if to.components().is_some() {
            g = to.unpack(&g)?.iter().map(|part| part.to_device(&Device::cpu(0))).sum();
        }
        if let Some(components) = from.components() {
            g /= components.len();
        }
        Ok([g.try_to_device(from)?])
    });
    rules.add(&PACK, Saves::NOTHING, |b| Device::in_attrs(b.attrs(), "device")?.unpack(b.upstream(0)));
    rules.add(&UNPACK, Saves::NOTHING, |b| {
        let parts: Vec<_> = (0..b.output_count()).map(|i| b.upstream(i)).collect();
        Ok([Device::in_attrs(b.attrs(), "device")?.pack(&parts)?])
    });
    rules.add(&ALL_REDUCE, Saves::NOTHING, |b| Ok([ReplicaGroup::in_attrs(b.attrs())?.all_reduce(b.upstream(0))?]));
    rules.add(&ALL_GATHER, Saves::NOTHING, |b| {
        let group = ReplicaGroup::in_attrs(b.attrs())?;
        let own_row = group.for_each_replica(|replica| Tensor::new(replica as i64))?;
        Ok([group.all_reduce(b.upstream(0))?.take(own_row, 0)])
    });
    rules.add(&BROADCAST, Saves::NOTHING, |b| {
        let (group, root) = (ReplicaGroup::in_attrs(b.attrs())?, b.attrs().int("root"));
        let is_root = group.for_each_replica(|replica| Tensor::new(replica as i64 == root))?;
        Ok([is_root.select(group.all_reduce(b.upstream(0))?, 0.0)])
    });
}
