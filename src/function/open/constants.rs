//! Constants that differ from one size to another.

use super::formula::{Formula, Measures, Number, is_rounding};
use crate::tensor::layout::Strides;
use crate::tensor::{DType, Spec, Tensor};

/// A constant with more distinct elements than this is not fitted one element at a time.
pub(crate) const FEW: usize = 64;

/// A constant of any size: the start of its contents along each axis or, where they have one element, that repeated.
/// So zeros are one number, and a range, a mask or a table of sines is kept once, at its largest.
pub(crate) struct Stretch {
    pub(crate) contents: Contents,
    pub(crate) shape: Vec<Formula>,
}

pub(crate) enum Contents {
    Table(Tensor),
    /// In row-major order.
    Numbers(Spec, Vec<Number>),
}

impl Stretch {
    /// From what the constant is in each trace. They have one rank and dtype.
    pub(crate) fn fit(constants: &[&Tensor], measures: &mut Measures) -> Option<Self> {
        let (rank, dtype) = (constants[0].rank(), constants[0].dtype());
        if constants.iter().any(|it| it.is_opaque()) {
            return None;
        }
        let size = |axis: usize| measures.fit(&Vec::from_iter(constants.iter().map(|it| it.shape()[axis] as i64)));
        let shape = (0..rank).map(size).collect::<Option<_>>()?;
        let mut parts = Vec::from_iter(constants.iter().copied().filter(|it| it.numel() > 0).cloned());
        for axis in 0..rank {
            if parts.iter().all(|part| repeats(part, axis)) {
                parts.iter_mut().for_each(|part| *part = layer(part, axis, 0));
            }
        }
        let Some(largest) = parts.iter().max_by_key(|part| part.numel()) else {
            return Some(Self {
                contents: Contents::Table(Tensor::repeated(0.0, &Spec::new(vec![1; rank], dtype))),
                shape,
            });
        };
        if parts.iter().all(|part| start_of(largest, part.shape()).is_some_and(|it| is_identical(&it, part))) {
            return Some(Self { contents: Contents::Table(largest.copied().ok()?), shape });
        }
        let are_alike = parts.len() == constants.len() && parts.iter().all(|part| part.spec() == largest.spec());
        let numbers = (are_alike && largest.numel() <= FEW).then(|| fit_each(&parts, measures))??;
        Some(Self { contents: Contents::Numbers(largest.spec().clone(), numbers), shape })
    }

    pub(super) fn at(&self, measures: &[i64]) -> Option<Tensor> {
        let contents = match &self.contents {
            Contents::Table(table) => table.clone(),
            Contents::Numbers(spec, numbers) => {
                let mut bytes = Vec::new();
                for number in numbers {
                    bytes.extend_from_slice(number.at(measures, spec.dtype())?.as_bytes());
                }
                Tensor::from_bytes(&bytes, spec.shape(), spec.dtype()).ok()?
            }
        };
        start_of(&contents, &shape_at(&self.shape, measures)?)
    }
}

pub(super) fn shape_at(shape: &[Formula], measures: &[i64]) -> Option<Vec<usize>> {
    shape.iter().map(|size| size.at(measures)?.try_into().ok()).collect()
}

fn fit_each(parts: &[Tensor], measures: &mut Measures) -> Option<Vec<Number>> {
    let (dtype, elements) = (parts[0].dtype(), 0..parts[0].numel());
    if dtype.is_float() {
        let rows = Vec::from_iter(parts.iter().map(Tensor::to_f64s));
        return elements.map(|at| measures.fit_floats(&Vec::from_iter(rows.iter().map(|it| it[at])), dtype)).collect();
    }
    let whole = |part: &Tensor| dtype.is_integer().then(|| part.converted(DType::I64).ok())?;
    let rows: Vec<Vec<i64>> = parts.iter().map(|part| Some(whole(part)?.to_vec())).collect::<Option<_>>()?;
    elements.map(|at| measures.fit(&Vec::from_iter(rows.iter().map(|it| it[at]))).map(Number::Whole)).collect()
}

/// A view of the first elements along each axis, in which an axis of one element repeats.
fn start_of(table: &Tensor, shape: &[usize]) -> Option<Tensor> {
    let stride = |axis: usize| match table.shape()[axis] {
        1 => Some(0),
        size => (size >= shape[axis]).then(|| table.strides()[axis]),
    };
    let is_possible = table.rank() == shape.len() && table.spec().with_shape(shape).byte_size().is_ok();
    let strides = is_possible.then(|| (0..shape.len()).map(stride).collect::<Option<Strides>>())??;
    Some(table.view(shape, strides, 0))
}

/// One position along an axis.
fn layer(tensor: &Tensor, axis: usize, position: isize) -> Tensor {
    let mut shape = tensor.shape().to_vec();
    shape[axis] = 1;
    tensor.view(&shape, tensor.strides().into(), position * tensor.strides()[axis])
}

fn repeats(tensor: &Tensor, axis: usize) -> bool {
    let first = layer(tensor, axis, 0);
    // Two layers settle it for most tensors, however large.
    tensor.shape()[axis] == 1
        || is_identical(&first, &layer(tensor, axis, 1))
            && start_of(&first, tensor.shape()).is_some_and(|repeated| is_identical(&repeated, tensor))
}

/// Whether two constants have the same bits, or are the same variable.
pub(crate) fn is_identical(a: &Tensor, b: &Tensor) -> bool {
    if a.is_opaque() || b.is_opaque() || a.spec() != b.spec() {
        return a.id() == b.id();
    }
    if a.numel() == 0 || a.as_ptr() == b.as_ptr() && a.strides() == b.strides() {
        return true;
    }
    let [a, b] = without_repeats(a, b);
    matches!((a.row_major(), b.row_major()), (Ok(a), Ok(b)) if a.as_bytes() == b.as_bytes())
}

/// The same, except that numbers which were fitted may be rounded another way.
pub(super) fn agree(a: &Tensor, b: &Tensor) -> bool {
    if is_identical(a, b) {
        return true;
    }
    let are_floats = !a.is_opaque() && !b.is_opaque() && a.spec() == b.spec() && a.dtype().is_float();
    let fitted = are_floats.then(|| without_repeats(a, a)[0].numel() <= FEW || without_repeats(b, b)[0].numel() <= FEW);
    fitted == Some(true) && {
        let [x, y] = without_repeats(a, b).map(|it| it.to_f64s());
        x.into_iter().zip(y).all(|(x, y)| is_rounding(x, y, a.dtype()))
    }
}

/// Two tensors of one shape, without the copies that the strides of both show.
fn without_repeats(a: &Tensor, b: &Tensor) -> [Tensor; 2] {
    let size = |axis: usize| if [a, b].iter().all(|it| it.strides()[axis] == 0) { 1 } else { a.shape()[axis] };
    let shape = Vec::from_iter((0..a.rank()).map(size));
    [a, b].map(|it| it.view(&shape, it.strides().into(), 0))
}
