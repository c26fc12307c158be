//! Named trees of variables.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashSet;

use super::Variable;

/// A struct that holds variables, at any depth. Implement it with [`module!`](crate::module).
///
/// A variable's name is its path of fields and positions, such as `blocks.2.norm.weight`.
pub trait Module {
    /// Calls `visitor` with each variable and its name, to which `prefix` is joined.
    fn visit(&self, prefix: &str, visitor: &mut dyn FnMut(&str, &Variable));

    /// The same, for a visitor that puts other variables in their places.
    fn visit_mut(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut Variable));

    /// Every variable with its name, in the order of the fields. A shared variable appears under each of its names.
    fn named_variables(&self) -> Vec<(String, Variable)> {
        let mut found = Vec::new();
        self.visit("", &mut |name, variable| found.push((name.to_owned(), variable.clone())));
        found
    }

    /// The trainable variables, each once, under the first of its names.
    fn trainable_variables(&self) -> Vec<(String, Variable)> {
        let (mut found, mut seen) = (self.named_variables(), HashSet::new());
        found.retain(|(_, variable)| variable.is_trainable() && seen.insert(variable.id()));
        found
    }

    /// The variables that `pattern` names, or that are within a module that it names. A `*` stands for any run of
    /// characters: `blocks.0`, `*.bias`.
    fn variables_matching(&self, pattern: &str) -> Vec<(String, Variable)> {
        let (mut found, within) = (self.named_variables(), format!("{pattern}.*"));
        found.retain(|(name, _)| name_matches(pattern, name) || name_matches(&within, name));
        found
    }
}

pub(crate) fn name_matches(pattern: &str, name: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(rest) = pieces.next().and_then(|first| name.strip_prefix(first)) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    rest.strip_suffix(last)
        .and_then(|rest| pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1)))
        .is_some()
}

/// What a field of a [`Module`] can be: a variable, a module, or an `Option`, `Vec`, array, tuple, map, `Arc` or `Rc`
/// of them. A map's keys become names, and are visited in the order of those.
pub trait State {
    /// Calls `visitor` with each variable in the field `name` of the module at `prefix`.
    fn visit_as(&self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &Variable));

    /// The same, for a visitor that puts other variables in their places.
    fn visit_mut_as(&mut self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &mut Variable));
}

fn joined(prefix: &str, name: &str) -> String {
    let name = name.trim_start_matches("r#");
    [prefix, if prefix.is_empty() || name.is_empty() { "" } else { "." }, name].concat()
}

impl State for Variable {
    fn visit_as(&self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
        visitor(&joined(prefix, name), self);
    }

    fn visit_mut_as(&mut self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
        visitor(&joined(prefix, name), self);
    }
}

impl<M: Module + ?Sized> State for M {
    fn visit_as(&self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
        self.visit(&joined(prefix, name), visitor);
    }

    fn visit_mut_as(&mut self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
        self.visit_mut(&joined(prefix, name), visitor);
    }
}

impl<S: State> State for Option<S> {
    fn visit_as(&self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
        self.iter().for_each(|state| state.visit_as(prefix, name, visitor));
    }

    fn visit_mut_as(&mut self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
        self.iter_mut().for_each(|state| state.visit_mut_as(prefix, name, visitor));
    }
}

macro_rules! sequences {
    ($([$($generics:tt)*] $type:ty),+) => {$(
        impl<S: State, $($generics)*> State for $type {
            fn visit_as(&self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
                let prefix = joined(prefix, name);
                self.iter().enumerate().for_each(|(i, state)| state.visit_as(&prefix, &i.to_string(), visitor));
            }

            fn visit_mut_as(&mut self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
                let prefix = joined(prefix, name);
                self.iter_mut().enumerate().for_each(|(i, state)| state.visit_mut_as(&prefix, &i.to_string(), visitor));
            }
        }
    )+};
}

sequences!([] Vec<S>, [const N: usize] [S; N]);

macro_rules! tuples {
    ($(($($index:tt $part:ident),+))+) => {$(
        impl<$($part: State),+> State for ($($part,)+) {
            fn visit_as(&self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
                $(self.$index.visit_as(&joined(prefix, name), stringify!($index), visitor);)+
            }

            fn visit_mut_as(&mut self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
                $(self.$index.visit_mut_as(&joined(prefix, name), stringify!($index), visitor);)+
            }
        }
    )+};
}

tuples! {
    (0 A) (0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D) (0 A, 1 B, 2 C, 3 D, 4 E) (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
}

/// A hash map's own order differs from run to run, and sums over its variables would too.
fn by_name<K: Display, S>(entries: impl Iterator<Item = (K, S)>) -> Vec<(String, S)> {
    let mut named: Vec<_> = entries.map(|(key, state)| (key.to_string(), state)).collect();
    named.sort_by(|a, b| a.0.cmp(&b.0));
    named
}

macro_rules! maps {
    ($([$($generics:tt)*] $type:ty),+) => {$(
        impl<K: Display, S: State, $($generics)*> State for $type {
            fn visit_as(&self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
                let prefix = joined(prefix, name);
                by_name(self.iter()).into_iter().for_each(|(key, state)| state.visit_as(&prefix, &key, visitor));
            }

            fn visit_mut_as(&mut self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
                let prefix = joined(prefix, name);
                by_name(self.iter_mut()).into_iter().for_each(|(key, state)| state.visit_mut_as(&prefix, &key, visitor));
            }
        }
    )+};
}

maps!([] BTreeMap<K, S>, [H] HashMap<K, S, H>);

macro_rules! shared {
    ($($pointer:ident),+) => {$(
        /// To put other variables in it, as `deep_copy` does, takes a clone, so its other owners keep theirs.
        impl<S: State + Clone> State for $pointer<S> {
            fn visit_as(&self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
                (**self).visit_as(prefix, name, visitor);
            }

            fn visit_mut_as(&mut self, prefix: &str, name: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
                $pointer::make_mut(self).visit_mut_as(prefix, name, visitor);
            }
        }
    )+};
}

shared!(Arc, Rc);

impl<M: Module + ?Sized> Module for Box<M> {
    fn visit(&self, prefix: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
        (**self).visit(prefix, visitor);
    }

    fn visit_mut(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
        (**self).visit_mut(prefix, visitor);
    }
}
