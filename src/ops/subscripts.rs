//! Reading and replacing the part of a tensor that integers and ranges name, as `x[:, 0]` does in NumPy.

use std::ops::{Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use super::args::Int;
use super::slicing::{SLICE, SLICE_ASSIGN, Selection, range_attrs};
use super::{Operand, or_refuse, same_dtype};
use crate::eager::{Attrs, Input, run};
use crate::error::{Result, ensure, error};
use crate::tensor::{Shape, Spec, Tensor, layout};

/// A subscript for the first axis, or a tuple with one for each of the leading axes.
///
/// A subscript is an integer, which picks one position and drops the axis; a range such as `..`, `2..` or `..=-2`; or
/// a range in a [`Step`]. Negative positions count from the end. As in Python, a range stops at the axis's ends.
pub trait Subscripts: ToSubscripts {}

impl<T: ToSubscripts> Subscripts for T {}

/// Every so many positions of a range: `Step(1.., 2)` is Python's `1::2`, and `Step(.., -1)` is `::-1`.
#[derive(Clone, Copy, Debug)]
pub struct Step<R>(pub R, pub isize);

pub trait ToSubscripts {
    fn to_subscripts(&self) -> Vec<Subscript>;
}

pub enum Subscript {
    Position(isize),
    /// `[start, stop, step]`.
    Range([isize; 3]),
}

pub trait ToSubscript {
    fn to_subscript(&self) -> Subscript;
}

pub trait Span {
    fn bounds(&self) -> [Bound<isize>; 2];
}

impl Span for RangeFull {
    fn bounds(&self) -> [Bound<isize>; 2] {
        [Bound::Unbounded; 2]
    }
}

impl ToSubscript for RangeFull {
    fn to_subscript(&self) -> Subscript {
        Step(.., 1).to_subscript()
    }
}

macro_rules! ranges {
    ($($Range:ident),+) => {$(
        impl<I: Int> Span for $Range<I> {
            fn bounds(&self) -> [Bound<isize>; 2] {
                [self.start_bound(), self.end_bound()].map(|bound| bound.map(|at| at.to_i64() as isize))
            }
        }

        impl<I: Int> ToSubscript for $Range<I> {
            fn to_subscript(&self) -> Subscript {
                Step(self.clone(), 1).to_subscript()
            }
        }
    )+};
}

ranges!(Range, RangeFrom, RangeTo, RangeInclusive, RangeToInclusive);

impl<R: Span> ToSubscript for Step<R> {
    fn to_subscript(&self) -> Subscript {
        stepped(self.0.bounds(), self.1)
    }
}

fn stepped([start, stop]: [Bound<isize>; 2], step: isize) -> Subscript {
    let (first, past_last) = if step < 0 { (-1, isize::MIN) } else { (0, isize::MAX) };
    let start = if let Bound::Included(start) = start { start } else { first };
    let stop = match stop {
        Bound::Excluded(stop) => stop,
        // One further on would wrap round to the other end.
        Bound::Included(last) if last != -1 - first => last.saturating_add(step.signum()),
        _ => past_last,
    };
    Subscript::Range([start, stop, step])
}

impl<I: Int> ToSubscript for I {
    fn to_subscript(&self) -> Subscript {
        Subscript::Position(self.to_i64() as isize)
    }
}

impl<S: ToSubscript> ToSubscripts for S {
    fn to_subscripts(&self) -> Vec<Subscript> {
        vec![self.to_subscript()]
    }
}

macro_rules! tuples {
    ($($($S:ident $field:tt)+;)+) => {$(
        impl<$($S: ToSubscript),+> ToSubscripts for ($($S,)+) {
            fn to_subscripts(&self) -> Vec<Subscript> {
                vec![$(self.$field.to_subscript()),+]
            }
        }
    )+};
}

tuples! {
    A 0 B 1;
    A 0 B 1 C 2;
    A 0 B 1 C 2 D 3;
    A 0 B 1 C 2 D 3 E 4;
    A 0 B 1 C 2 D 3 E 4 F 5;
}

impl Tensor {
    /// A view of the part that [`Subscripts`] name.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let x = Tensor::new([[1, 2, 3], [4, 5, 6]]);
    /// assert_eq!(x.at(-1), Tensor::new([4, 5, 6]));
    /// assert_eq!(x.at((.., 0)), Tensor::new([1, 4]));
    /// assert_eq!(x.at((0, 1..)), Tensor::new([2, 3]));
    /// assert_eq!(x.with_slice((.., Step(.., 2)), 0), Tensor::new([[0, 2, 0], [0, 5, 0]]));
    /// ```
    ///
    /// # Panics
    /// If there are more subscripts than axes, or an integer is out of range.
    #[track_caller]
    pub fn at(&self, subscripts: impl Subscripts) -> Tensor {
        let part = or_refuse("At", &[self], SubscriptedPart::new(self.shape(), &subscripts.to_subscripts()));
        let slice = run(&SLICE, [self.into()], part.ranges);
        if part.shape.len() == slice.rank() { slice } else { slice.reshape(&*part.shape) }
    }

    /// A new tensor, in which the part that [`at`](Self::at) would give is replaced by `values`, broadcast to fit.
    #[track_caller]
    pub fn with_slice(&self, subscripts: impl Subscripts, values: impl Operand) -> Tensor {
        let (values, ranges) =
            assignment("WithSlice", self, &subscripts.to_subscripts(), values.into_input(self.dtype()));
        run(&SLICE_ASSIGN, [self.into(), values.into()], ranges)
    }
}

/// The values and the attributes with which an op assigns to a part of `target`.
#[track_caller]
pub(crate) fn assignment(name: &str, target: &Tensor, subscripts: &[Subscript], values: Input) -> (Tensor, Attrs) {
    let part =
        SubscriptedPart::new(target.shape(), subscripts).and_then(|part| part.fit_for(target.spec(), values.spec()));
    let part = or_refuse(name, &[target, &values], part);
    let values = if values.rank() == 0 { values.into_owned().placed_like(target).into() } else { values };
    (values.broadcast_to(&part.shape).reshape(&*part.window), part.ranges)
}

struct SubscriptedPart {
    ranges: Attrs,
    /// The shape of the slice, which keeps the axes that integers pick from.
    window: Shape,
    shape: Shape,
}

impl SubscriptedPart {
    fn new(whole: &[usize], subscripts: &[Subscript]) -> Result<Self> {
        ensure!(subscripts.len() <= whole.len(), "there are {} subscripts for {} axes", subscripts.len(), whole.len());
        let range = |(axis, subscript): (usize, &Subscript)| match (subscript, whole[axis] as isize) {
            (&Subscript::Range(range), _) => Ok(range),
            (&Subscript::Position(at), size) if (-size..size).contains(&at) => {
                Ok([at.rem_euclid(size), at.rem_euclid(size) + 1, 1])
            }
            (Subscript::Position(at), size) => Err(error!(OutOfRange, "{at} is outside axis {axis}, of size {size}")),
        };
        let ranges = range_attrs(&subscripts.iter().enumerate().map(range).collect::<Result<Vec<_>>>()?);
        let window = Selection::new(whole, &ranges)?.shape;
        let kept = (0..whole.len()).filter(|&axis| !matches!(subscripts.get(axis), Some(Subscript::Position(_))));
        Ok(Self { shape: kept.map(|axis| window[axis]).collect(), window, ranges })
    }

    fn fit_for(self, target: &Spec, values: &Spec) -> Result<Self> {
        same_dtype(&[target, values])?;
        let fits = layout::broadcast_shapes(values.shape(), &self.shape).is_ok_and(|both| both == self.shape);
        ensure!(fits, "the values do not broadcast to the part's shape, {:?}", self.shape);
        Ok(self)
    }
}
