//! What every family does with its parameters: their dtype, their batch, and their checks.

use std::panic::Location;

use crate::eager::autocast;
use crate::eager::context::Stage;
use crate::error::{Result, ensure};
use crate::ops::{Operand, or_refuse, same_float};
use crate::state::Rng;
use crate::tensor::{DType, Spec, Tensor, layout};

/// An operand. A scalar is held as an f64, and has no say in the dtype.
#[derive(Clone)]
pub(super) struct Given {
    pub(super) tensor: Tensor,
    is_scalar: bool,
}

#[track_caller]
pub(super) fn given(operand: impl Operand) -> Given {
    let is_scalar = operand.literal().is_some();
    Given { tensor: operand.into_input(DType::F64).into_owned(), is_scalar }
}

impl Given {
    /// With a last axis of size 1.
    #[track_caller]
    pub(super) fn in_a_row(self) -> Self {
        Self { tensor: self.tensor.unsqueeze(-1), ..self }
    }
}

/// What a family is like.
#[derive(Debug)]
pub(super) struct Family<const N: usize> {
    pub(super) name: &'static str,
    /// For each parameter, how many of its last axes are not the batch's.
    pub(super) own_axes: [usize; N],
    /// Whether it computes in f64, since the logarithms of gamma functions cancel.
    pub(super) needs_f64: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Parameters<const N: usize> {
    family: &'static Family<N>,
    values: [Tensor; N],
    /// `None` if all are scalars.
    dtype: Option<DType>,
    batch: Vec<usize>,
}

impl<const N: usize> Parameters<N> {
    /// `prepare` checks the values, and gives those to keep.
    #[track_caller]
    pub(super) fn new(
        family: &'static Family<N>,
        given: [Given; N],
        prepare: impl FnOnce([Tensor; N]) -> Result<[Tensor; N]>,
    ) -> Result<Self> {
        let (line, named) = (Location::caller(), |error: crate::Error| error.context(family.name));
        let specs = Vec::from_iter(given.iter().filter(|it| !it.is_scalar).map(|it| it.tensor.spec()));
        let batch = batch_of(family, &given, &specs).map_err(named)?;
        let dtype = specs.first().map(|spec| spec.dtype());
        let mut parameters = Self { family, values: given.map(|it| it.tensor), dtype, batch };
        let _context = (autocast::suspend(), Stage::at(line).enter());
        parameters.values = prepare(parameters.working(dtype)).map_err(named)?;
        Ok(parameters)
    }

    /// The sizes of a parameter's own axes.
    pub(super) fn own_shape(&self, index: usize) -> &[usize] {
        let shape = self.values[index].shape();
        &shape[shape.len() - self.family.own_axes[index]..]
    }

    fn working_dtype(&self, of_result: Option<DType>) -> DType {
        of_result.filter(|_| !self.family.needs_f64).map_or(DType::F64, DType::widened)
    }

    fn working(&self, of_result: Option<DType>) -> [Tensor; N] {
        self.values.clone().map(|value| value.into_dtype(self.working_dtype(of_result)))
    }

    /// A `formula` of the parameters, for each of the batch. Its result has the axes `own` after those.
    #[track_caller]
    pub(super) fn compute(&self, own: &[usize], formula: impl FnOnce([Tensor; N]) -> Tensor) -> Tensor {
        finished(self.dtype, &[&self.batch, own].concat(), || formula(self.working(self.dtype)))
    }

    /// A `formula` of the parameters and a value, whose last axes must be `own`. It may hold integers or bools.
    #[track_caller]
    pub(super) fn at(
        &self,
        value: Given,
        own: &[usize],
        formula: impl FnOnce([Tensor; N], Tensor) -> Tensor,
    ) -> Tensor {
        let Given { tensor: value, is_scalar } = value;
        let of_value = Some(value.dtype()).filter(|dtype| dtype.is_differentiable() && !is_scalar);
        let checked = || {
            ensure!(value.shape().ends_with(own), "the last axes of a value must be {own:?}");
            self.beside(of_value, &value.shape()[..value.rank() - own.len()])
        };
        let (dtype, shape) = or_refuse(self.family.name, &[&value], checked());
        finished(dtype, &shape, || formula(self.working(dtype), value.into_dtype(self.working_dtype(dtype))))
    }

    /// A `formula` of these parameters and another distribution's.
    #[track_caller]
    pub(super) fn against(&self, other: &Self, formula: impl FnOnce([Tensor; N], [Tensor; N]) -> Tensor) -> Tensor {
        let checked = || {
            let (own, others) = (self.own_shape(0), other.own_shape(0));
            ensure!(own == others, "one distribution is over {own:?}, but the other over {others:?}");
            self.beside(other.dtype, &other.batch)
        };
        let (dtype, shape) = or_refuse(self.family.name, &[&self.values[0], &other.values[0]], checked());
        finished(dtype, &shape, || formula(self.working(dtype), other.working(dtype)))
    }

    /// The dtype and the shape of a result that also depends on something else.
    fn beside(&self, dtype: Option<DType>, batch: &[usize]) -> Result<(Option<DType>, Vec<usize>)> {
        let specs = Vec::from_iter([self.dtype, dtype].into_iter().flatten().map(|dtype| Spec::new([], dtype)));
        if !specs.is_empty() {
            same_float(&Vec::from_iter(&specs))?;
        }
        Ok((self.dtype.or(dtype), layout::broadcast_shapes(&self.batch, batch)?.to_vec()))
    }

    /// What `draw` makes of the parameters and a source of noise for so many samples.
    #[track_caller]
    pub(super) fn sample(
        &self,
        shape: &[usize],
        rng: &Rng,
        draw: impl FnOnce([Tensor; N], &Noise) -> Tensor,
    ) -> Tensor {
        let (_context, values) =
            ((autocast::suspend(), Stage::at(Location::caller()).enter()), self.working(self.dtype));
        let like = values.iter().find(|it| it.is_opaque()).unwrap_or(&values[0]).clone();
        let dtype = self.dtype.unwrap_or(DType::F64);
        draw(values, &Noise { rng, shape: [shape, &self.batch].concat(), like, dtype })
    }
}

fn batch_of<const N: usize>(family: &Family<N>, given: &[Given; N], tensors: &[&Spec]) -> Result<Vec<usize>> {
    if !tensors.is_empty() {
        same_float(tensors)?;
    }
    let mut batch = Vec::new();
    for (Given { tensor, .. }, own) in given.iter().zip(family.own_axes) {
        let fits = tensor.rank() >= own && !tensor.shape()[tensor.rank() - own..].contains(&0);
        ensure!(fits, "a parameter is {}, but must end in {own} axes that are not empty", tensor.spec());
        batch = layout::broadcast_shapes(&batch, &tensor.shape()[..tensor.rank() - own])?.to_vec();
    }
    Ok(batch)
}

#[track_caller]
fn finished(dtype: Option<DType>, shape: &[usize], formula: impl FnOnce() -> Tensor) -> Tensor {
    let dtype = autocast::full(dtype.unwrap_or(DType::F64));
    let _context = (autocast::suspend(), Stage::at(Location::caller()).enter());
    let result = formula().into_dtype(dtype);
    if result.shape() == shape { result } else { result.broadcast_to(shape) }
}

/// Draws in the working dtype, on the parameters' device.
pub(super) struct Noise<'a> {
    pub(super) rng: &'a Rng,
    /// The axes of the samples and of the batch.
    pub(super) shape: Vec<usize>,
    like: Tensor,
    /// That of a sample.
    pub(super) dtype: DType,
}

impl Noise<'_> {
    pub(super) fn normal(&self, own: &[usize]) -> Tensor {
        self.rng.normal([&self.shape, own].concat(), self.like.dtype()).placed_like(&self.like)
    }

    pub(super) fn uniform(&self, dtype: DType) -> Tensor {
        self.rng.uniform(&self.shape, dtype).placed_like(&self.like)
    }

    /// A parameter for each sample.
    pub(super) fn spread(&self, parameter: &Tensor, own: &[usize]) -> Tensor {
        parameter.clone().placed_like(&self.like).broadcast_to([&self.shape, own].concat())
    }
}

pub(super) fn finite(x: Tensor, name: &str) -> Result<Tensor> {
    x.require(x.is_finite(), &format!("{name} must be finite"))
}

pub(super) fn positive(x: Tensor, name: &str) -> Result<Tensor> {
    x.require(x.gt(0.0).logical_and(x.is_finite()), &format!("{name} must be positive and finite"))
}

/// A log-density that is -∞ outside its support. There `formula` is given a `safe` value, to keep gradients finite.
pub(super) fn supported(x: &Tensor, is_inside: Tensor, safe: f64, formula: impl FnOnce(Tensor) -> Tensor) -> Tensor {
    let inside = formula(is_inside.select(x, safe));
    let outside = x.is_nan().select(f64::NAN, f64::NEG_INFINITY).into_dtype(inside.dtype());
    is_inside.select(inside, outside)
}
