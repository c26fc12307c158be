//! Collections of examples.

use super::invalid;
use crate::{Code, Error, Result, Rng, Tensor};

/// Examples of `N` tensors each, in a fixed order. A [`Loader`](super::Loader) reads them on a thread of its own.
///
/// ```
/// use gradtape::data::Dataset;
/// use gradtape::{Result, Tensor};
///
/// struct Squares;
///
/// impl Dataset<2> for Squares {
///     fn len(&self) -> usize {
///         100
///     }
///
///     fn example(&self, index: usize) -> Result<[Tensor; 2]> {
///         Ok([index, index * index].map(|value| Tensor::new(value as f32)))
///     }
/// }
///
/// assert_eq!(Squares.batch(&[3, 5])?[1], Tensor::new([9.0f32, 25.0]));
/// # Ok::<(), gradtape::Error>(())
/// ```
pub trait Dataset<const N: usize>: Send + Sync {
    /// How many examples there are.
    fn len(&self) -> usize;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The example at `index`, which is less than [`len`](Self::len).
    ///
    /// # Errors
    /// Whatever keeps it from being read.
    fn example(&self, index: usize) -> Result<[Tensor; N]>;

    /// Several examples, stacked along a new first axis. Override it to pad them, or where there is a faster way.
    ///
    /// # Errors
    /// Those of [`example`](Self::example), and `InvalidArgument` if there are none or their shapes or dtypes differ.
    fn batch(&self, indices: &[usize]) -> Result<[Tensor; N]> {
        let read = |&index| self.example(index).map_err(|error| error.context(format_args!("example {index}")));
        let examples = indices.iter().map(read).collect::<Result<Vec<_>>>()?;
        let first = examples.first().ok_or_else(|| invalid("a batch needs at least one example"))?;
        for (index, example) in indices.iter().zip(&examples) {
            if let Some((odd, usual)) = example.iter().zip(first).find(|(a, b)| a.spec() != b.spec()) {
                let (odd, usual, other) = (odd.spec(), usual.spec(), indices[0]);
                let cure = "pad them in `Dataset::batch`";
                return Err(invalid(format!("example {index} has {odd} where example {other} has {usual}: {cure}")));
            }
        }
        Ok(std::array::from_fn(|part| Tensor::stack(&examples.iter().map(|e| &e[part]).collect::<Vec<_>>(), 0)))
    }
}

/// Tensors in memory, with one example at each position of their first axis.
#[derive(Clone, Debug)]
pub struct TensorDataset<const N: usize> {
    tensors: [Tensor; N],
    len: usize,
}

impl<const N: usize> TensorDataset<N> {
    /// A dataset of these tensors, with no copy.
    ///
    /// # Errors
    /// `InvalidArgument` unless they all have a first axis of one size.
    pub fn new(tensors: [Tensor; N]) -> Result<Self> {
        let shapes = tensors.each_ref().map(Tensor::shape);
        match shapes.first() {
            Some(&&[len, ..]) if shapes.iter().all(|shape| shape.first() == Some(&len)) => Ok(Self { tensors, len }),
            _ => Err(invalid(format!("a dataset's tensors need a first axis of one size, but are {shapes:?}"))),
        }
    }

    /// The whole tensors.
    pub fn tensors(&self) -> &[Tensor; N] {
        &self.tensors
    }

    /// Sets `count` examples aside, chosen by `seed`. Returns the rest, and then those.
    ///
    /// # Errors
    /// `OutOfRange` if there are not that many.
    pub fn hold_out(&self, count: usize, seed: u64) -> Result<(Self, Self)> {
        let too_many = || Error::new(Code::OutOfRange, format!("cannot hold out {count} of {} examples", self.len));
        let order = shuffled(self.len, &Rng::new(seed));
        let (held, rest) = order.split_at_checked(count).ok_or_else(too_many)?;
        Ok((Self::new(self.batch(rest)?)?, Self::new(self.batch(held)?)?))
    }

    fn take(&self, indices: &[usize], shape: &[usize]) -> Result<[Tensor; N]> {
        if let Some(index) = indices.iter().find(|&&index| index >= self.len) {
            return Err(Error::new(Code::OutOfRange, format!("there is no example {index} among {}", self.len)));
        }
        let indices = Tensor::from_vec(indices.iter().map(|&index| index as i64).collect(), shape)?;
        Ok(self.tensors.each_ref().map(|tensor| tensor.take(indices.to_device(&tensor.device()), 0)))
    }
}

impl<const N: usize> Dataset<N> for TensorDataset<N> {
    fn len(&self) -> usize {
        self.len
    }

    fn example(&self, index: usize) -> Result<[Tensor; N]> {
        self.take(&[index], &[])
    }

    fn batch(&self, indices: &[usize]) -> Result<[Tensor; N]> {
        self.take(indices, &[indices.len()])
    }
}

pub(super) fn shuffled(len: usize, rng: &Rng) -> Vec<usize> {
    rng.permutation(len).to_vec::<i64>().into_iter().map(|index| index as usize).collect()
}
