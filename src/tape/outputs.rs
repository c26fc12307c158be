//! What a closure may return.

use super::Gradients;
use crate::error::Result;
use crate::tensor::Tensor;

/// A `Tensor`, [`Gradients`] or `()`, or an array, `Vec`, tuple, `Option` or [`Result`] of them.
pub trait Outputs: EachTensor {}

impl<T: EachTensor> Outputs for T {}

pub trait EachTensor {
    fn collect<'a>(&'a mut self, places: &mut Vec<&'a mut Tensor>);

    /// Every tensor in order, to be read or replaced.
    fn places(&mut self) -> Vec<&mut Tensor> {
        let mut places = Vec::new();
        self.collect(&mut places);
        places
    }
}

impl EachTensor for Tensor {
    fn collect<'a>(&'a mut self, places: &mut Vec<&'a mut Tensor>) {
        places.push(self);
    }
}

impl EachTensor for Gradients {
    fn collect<'a>(&'a mut self, places: &mut Vec<&'a mut Tensor>) {
        places.extend(self.entries_mut().map(|(_, gradient)| gradient));
    }
}

impl EachTensor for () {
    fn collect<'a>(&'a mut self, _: &mut Vec<&'a mut Tensor>) {}
}

macro_rules! sequences {
    ($([$($generics:tt)*] $type:ty),+) => {$(
        impl<T: EachTensor, $($generics)*> EachTensor for $type {
            fn collect<'a>(&'a mut self, places: &mut Vec<&'a mut Tensor>) {
                self.iter_mut().for_each(|each| each.collect(places));
            }
        }
    )+};
}

sequences!([] Vec<T>, [] Option<T>, [] Result<T>, [const N: usize] [T; N]);

macro_rules! tuples {
    ($($($T:ident $field:tt)+;)+) => {$(
        impl<$($T: EachTensor),+> EachTensor for ($($T,)+) {
            fn collect<'a>(&'a mut self, places: &mut Vec<&'a mut Tensor>) {
                $(self.$field.collect(places);)+
            }
        }
    )+};
}

tuples! {
    A 0 B 1;
    A 0 B 1 C 2;
    A 0 B 1 C 2 D 3;
}
