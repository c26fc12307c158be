//! What a gradient function returns.

use std::fmt;

use crate::eager::{Attrs, attrs, try_run};
use crate::error::Result;
use crate::ops::indexing::TAKE_ADD;
use crate::ops::slicing::{SLICE_ADD, range_attrs};
use crate::tensor::{Spec, Tensor};

/// What one op adds to the gradient of one input. A `Tensor` or an `Option` of one converts into it.
pub struct Contribution(pub(crate) Addition);

pub(crate) enum Addition {
    /// The input is not connected through this op.
    Absent,
    /// It is connected, with gradient zero.
    Zero,
    Dense(Tensor),
    /// Adds to the total so far, if there is one, without building a tensor of the input's size. It is given the
    /// input's spec. The total for a half float is f32.
    Deferred(AddTo),
}

type AddTo = Box<dyn FnOnce(Option<Tensor>, &Spec) -> Result<Tensor>>;

impl Contribution {
    /// No gradient, as for an integer input or one that is not wanted.
    pub const NONE: Self = Self(Addition::Absent);
    /// A gradient of zero, which costs nothing but counts as a connection.
    pub const ZERO: Self = Self(Addition::Zero);

    /// `values` at the place that [`Tensor::slice`] with these ranges reads, and zero elsewhere.
    pub fn slice(values: Tensor, ranges: impl AsRef<[[isize; 3]]>) -> Self {
        Self::window(values, range_attrs(ranges.as_ref()))
    }

    pub(crate) fn window(values: Tensor, ranges: Attrs) -> Self {
        Self::added(values, |total, values| try_run(&SLICE_ADD, [total.into(), values.into()], ranges))
    }

    /// `values` at the places that [`Tensor::take`] with these arguments reads, and zero elsewhere.
    pub fn rows(values: Tensor, indices: Tensor, axis: isize) -> Self {
        Self::added(values, move |total, values| {
            try_run(&TAKE_ADD, [total.into(), indices.into(), values.into()], attrs!(axis = axis))
        })
    }

    pub(crate) fn as_dense(&self) -> Option<&Tensor> {
        if let Addition::Dense(gradient) = &self.0 { Some(gradient) } else { None }
    }

    /// `values`, wherever `add` puts them. It is given the total, or zeros if there is none yet, and `values` to match.
    pub(crate) fn added(values: Tensor, add: impl FnOnce(Tensor, Tensor) -> Result<Tensor> + 'static) -> Self {
        Self(Addition::Deferred(Box::new(|total, spec| match total {
            Some(total) if total.dtype() != spec.dtype() => add(total, values.widened()),
            Some(total) => add(total, values),
            None => add(Tensor::repeated(0.0, spec), values),
        })))
    }
}

impl fmt::Debug for Contribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Contribution").finish_non_exhaustive()
    }
}

impl From<Tensor> for Contribution {
    #[inline]
    fn from(gradient: Tensor) -> Self {
        Self(Addition::Dense(gradient))
    }
}

impl<C: Into<Contribution>> From<Option<C>> for Contribution {
    #[inline]
    fn from(gradient: Option<C>) -> Self {
        gradient.map_or(Self::NONE, Into::into)
    }
}

/// One [`Contribution`] for each input: an array or `Vec` of things that convert into one, or a `Result` of that.
pub trait Contributions: Deliver {}

impl<T: Deliver> Contributions for T {}

pub(crate) type ContributionList = Vec<Contribution>;

pub trait Deliver {
    fn deliver(self, list: &mut ContributionList) -> Result<()>;
}

impl<C: Into<Contribution>, const N: usize> Deliver for [C; N] {
    #[inline(always)]
    fn deliver(self, list: &mut ContributionList) -> Result<()> {
        for contribution in self {
            list.push(contribution.into());
        }
        Ok(())
    }
}

impl<C: Into<Contribution>> Deliver for Vec<C> {
    fn deliver(self, list: &mut ContributionList) -> Result<()> {
        list.extend(self.into_iter().map(Into::into));
        Ok(())
    }
}

impl<D: Deliver> Deliver for Result<D> {
    fn deliver(self, list: &mut ContributionList) -> Result<()> {
        self?.deliver(list)
    }
}
