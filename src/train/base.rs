//! The frozen parameters that a checkpoint leaves out, and relies on the program to make again.

use std::collections::{BTreeMap, HashSet};

use crate::io::TensorFile;
use crate::{DType, Module, Variable, no_grad};

/// The name of each, with a checksum of its value.
#[derive(Clone, Default)]
pub(super) struct Base(pub(super) BTreeMap<String, u32>);

impl Base {
    /// The model's frozen parameters, but for those that `earlier` holds: that file may be their only copy.
    pub(super) fn of(model: &dyn Module, earlier: Option<&TensorFile>) -> Self {
        let mut variables = model.named_variables();
        let is_held = |name: &str| earlier.is_some_and(|file| file.entry(name).is_some());
        let mut seen: HashSet<_> = variables.iter().filter(|(name, _)| is_held(name)).map(|it| it.1.id()).collect();
        variables.retain(|(_, variable)| is_frozen(variable) && seen.insert(variable.id()));
        Self(variables.into_iter().map(|(name, variable)| (name, checksum(&variable))).collect())
    }

    /// Those of them that the model still has, with the same values.
    pub(super) fn unchanged_in(&self, model: &dyn Module) -> Self {
        let unchanged = |(name, variable): (String, Variable)| {
            let stored = *self.0.get(&name)?;
            (checksum(&variable) == stored).then_some((name, stored))
        };
        Self(model.named_variables().into_iter().filter_map(unchanged).collect())
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }
}

/// Whether training leaves it as it is.
pub(super) fn is_frozen(variable: &Variable) -> bool {
    !variable.is_trainable() && !variable.is_buffer()
}

fn checksum(variable: &Variable) -> u32 {
    no_grad(|| match variable.dtype().part() {
        DType::F64 => crc32c::crc32c(bytemuck::cast_slice(&variable.read().as_reals().to_vec::<f64>())),
        _ => crc32c::crc32c(bytemuck::cast_slice(&variable.read().as_reals().cast(DType::F32).to_vec::<f32>())),
    })
}
