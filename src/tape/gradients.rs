//! The gradients of a module.

use std::ops::Index;

use hashbrown::HashMap;

use crate::state::Variable;
use crate::tensor::{Tensor, TensorId};

/// A gradient for each trainable variable of a [`Module`](crate::Module), in the order of its fields.
///
/// Index it by name or by variable: `gradients["head.weight"]`, `gradients[&model.head.weight]`.
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    entries: Vec<(String, Variable, Tensor)>,
    positions: HashMap<TensorId, usize>,
}

impl Gradients {
    /// The gradient of a variable, if there is one.
    pub fn get(&self, variable: &Variable) -> Option<&Tensor> {
        Some(&self.entries[*self.positions.get(&variable.id())?].2)
    }

    /// The gradient of the variable with this name, if there is one.
    pub fn by_name(&self, name: &str) -> Option<&Tensor> {
        self.iter().find(|entry| entry.0 == name).map(|entry| entry.2)
    }

    /// Each name, variable and gradient.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Variable, &Tensor)> {
        self.entries.iter().map(|(name, variable, gradient)| (name.as_str(), variable, gradient))
    }

    /// How many variables have a gradient.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether none has.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn entries_mut(&mut self) -> impl Iterator<Item = (&Variable, &mut Tensor)> {
        self.entries.iter_mut().map(|entry| (&entry.1, &mut entry.2))
    }

    /// Replaces each gradient by a function of it. One that a trace may not have stays so.
    pub fn map(self, mut function: impl FnMut(Tensor) -> Tensor) -> Self {
        let mut mapped = |gradient: Tensor| match gradient.presence_flag() {
            Some(flag) => function(gradient).present_if(&flag),
            None => function(gradient),
        };
        self.into_iter().map(|(name, variable, gradient)| (name, variable, mapped(gradient))).collect()
    }
}

/// Gradients for the same variable add up, so chaining two sets and collecting them gives their sum.
impl FromIterator<(String, Variable, Tensor)> for Gradients {
    fn from_iter<I: IntoIterator<Item = (String, Variable, Tensor)>>(entries: I) -> Self {
        let (mut all, mut dtypes) = (Self::default(), Vec::new());
        for (name, variable, gradient) in entries {
            let position = *all.positions.entry(variable.id()).or_insert(all.entries.len());
            if let Some((_, _, sum)) = all.entries.get_mut(position) {
                let flags = sum.presence_flag().zip(gradient.presence_flag());
                *sum = sum.widened();
                *sum += gradient.widened();
                if let Some((first, second)) = flags {
                    *sum = sum.present_if(&first.logical_or(second));
                }
            } else {
                dtypes.push(gradient.dtype());
                all.entries.push((name, variable, gradient));
            }
        }
        for ((_, sum), dtype) in all.entries_mut().zip(dtypes).filter(|((_, sum), dtype)| sum.dtype() != *dtype) {
            *sum = sum.presence_flag().map_or(sum.cast(dtype), |flag| sum.cast(dtype).present_if(&flag));
        }
        all
    }
}

impl IntoIterator for Gradients {
    type Item = (String, Variable, Tensor);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.entries.into_iter()
    }
}

impl Index<&Variable> for Gradients {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, variable: &Variable) -> &Tensor {
        self.get(variable).expect("there is no gradient for this variable")
    }
}

impl Index<&str> for Gradients {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        let Some(gradient) = self.by_name(name) else { panic!("there is no gradient for `{name}`") };
        gradient
    }
}
