//! The structures of tensors that closures take and return.

use std::cell::RefCell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::LazyLock;

use crate::error::Result;
use crate::tape::Gradients;
use crate::tensor::{Tensor, TensorId};

/// A structure of tensors: a `Tensor`, [`Gradients`], `()`, or a tuple, array, `Vec` or `Option` of such.
/// Implement it to return a struct of your own from a traced closure.
pub trait Tensors: Clone {
    /// Calls `visitor` with each tensor, always in the same order.
    fn visit_tensors(&mut self, visitor: &mut dyn FnMut(&mut Tensor));

    /// Gives its `Gradients` a place for each variable that those of `other` have.
    #[doc(hidden)]
    fn add_places(&mut self, _other: &Self) {}

    #[doc(hidden)]
    fn as_tensor(&self) -> Option<&Tensor> {
        None
    }
}

/// What a traced closure returns: [`Tensors`], or a `Result` of them.
pub trait Returned: Sealed {
    /// The type without the `Result`.
    type Value: Tensors;

    #[doc(hidden)]
    fn into_value(self) -> Result<Self::Value>;
}

pub trait Sealed: Sized {}

impl<T: Tensors> Sealed for T {}

impl<T: Tensors> Sealed for Result<T> {}

impl<T: Tensors> Returned for T {
    type Value = T;

    fn into_value(self) -> Result<T> {
        Ok(self)
    }
}

impl<T: Tensors> Returned for Result<T> {
    type Value = T;

    fn into_value(self) -> Result<T> {
        self
    }
}

/// One feature of a structure, as a visit meets it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mark {
    Tensor {
        offset: Option<usize>,
    },
    Length(usize),
    Variant(u64),
    /// The next tensor is in an `Option`.
    Optional,
    Gradients,
    /// The next tensor is the gradient of this variable.
    Gradient(TensorId),
}

thread_local! {
    /// A user's own `visit_tensors` passes on nothing but the visitor, so the containers within it report here.
    static OUTLINE: RefCell<Option<Vec<Mark>>> = const { RefCell::new(None) };
}

/// What the containers that `visit` goes through say of themselves.
pub(super) fn outline(visit: &mut dyn FnMut()) -> Vec<Mark> {
    OUTLINE.set(Some(Vec::new()));
    visit();
    OUTLINE.take().unwrap_or_default()
}

pub(super) fn note(mark: impl FnOnce() -> Mark) {
    OUTLINE.with_borrow_mut(|outline| {
        if let Some(marks) = outline {
            marks.push(mark());
        }
    });
}

pub(super) fn visit_part<T: Tensors>(part: &mut T, visitor: &mut dyn FnMut(&mut Tensor)) {
    note(|| Mark::Variant(BuildHasherDefault::<DefaultHasher>::default().hash_one(std::mem::discriminant(part))));
    part.visit_tensors(visitor);
}

/// Put in an `Option` or in `Gradients` by a visitor, it takes its place away.
pub(super) fn missing() -> &'static Tensor {
    static MISSING: LazyLock<Tensor> = LazyLock::new(|| Tensor::new(false));
    &MISSING
}

impl Tensors for Tensor {
    fn visit_tensors(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
        visitor(self);
    }

    fn as_tensor(&self) -> Option<&Tensor> {
        Some(self)
    }
}

impl Tensors for Gradients {
    fn visit_tensors(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
        note(|| Mark::Gradients);
        let mut is_whole = true;
        for (variable, gradient) in self.entries_mut() {
            note(|| Mark::Gradient(variable.id()));
            visitor(gradient);
            is_whole &= gradient.id() != missing().id();
        }
        if !is_whole {
            *self = std::mem::take(self).into_iter().filter(|entry| entry.2.id() != missing().id()).collect();
        }
    }

    fn add_places(&mut self, other: &Self) {
        let added = Vec::from_iter(other.clone().into_iter().filter(|entry| self.get(&entry.1).is_none()));
        *self = std::mem::take(self).into_iter().chain(added).collect();
    }
}

impl<T: Tensors> Tensors for Option<T> {
    fn visit_tensors(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
        note(|| Mark::Length(self.iter().len()));
        let Some(part) = self else { return };
        if part.as_tensor().is_none() {
            return visit_part(part, visitor);
        }
        note(|| Mark::Optional);
        part.visit_tensors(visitor);
        self.take_if(|part| part.as_tensor().is_some_and(|tensor| tensor.id() == missing().id()));
    }

    fn add_places(&mut self, other: &Self) {
        self.iter_mut().zip(other).for_each(|(part, other)| part.add_places(other));
    }
}

macro_rules! sequences {
    ($([$($generics:tt)*] $type:ty),+) => {$(
        impl<T: Tensors, $($generics)*> Tensors for $type {
            fn visit_tensors(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
                note(|| Mark::Length(self.len()));
                self.iter_mut().for_each(|part| visit_part(part, visitor));
            }

            fn add_places(&mut self, other: &Self) {
                self.iter_mut().zip(other).for_each(|(part, other)| part.add_places(other));
            }
        }
    )+};
}

sequences!([] Vec<T>, [const N: usize] [T; N]);

impl Tensors for () {
    fn visit_tensors(&mut self, _: &mut dyn FnMut(&mut Tensor)) {}
}

macro_rules! tuples {
    ($($($T:ident $field:tt)+;)+) => {$(
        impl<$($T: Tensors),+> Tensors for ($($T,)+) {
            fn visit_tensors(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
                $(visit_part(&mut self.$field, visitor);)+
            }

            fn add_places(&mut self, other: &Self) {
                $(self.$field.add_places(&other.$field);)+
            }
        }
    )+};
}

tuples! {
    A 0;
    A 0 B 1;
    A 0 B 1 C 2;
    A 0 B 1 C 2 D 3;
    A 0 B 1 C 2 D 3 E 4;
    A 0 B 1 C 2 D 3 E 4 F 5;
}
