//! The same elements in another shape, order or dtype.

use super::args::{axis_index, axis_mask, listed_axes};
use super::batching::Batched;
use super::decomposing::is;
use super::{Ints, identity, like_input};
use crate::eager::facts::Share::Cut;
use crate::eager::facts::{AxisMap, CallSpec, Identity, Linearity, View, Way, tangent_of_first};
use crate::eager::pointwise::allocate_like_inputs;
use crate::eager::{AttrType, Attrs, Batch, Call, Op, Primitive, attrs, define_ops, refuse, run, try_run};
use crate::error::{OrPanic, Result, ensure, error};
use crate::tensor::{DType, Shape, Spec, Tensor, layout};

define_ops!(
    pub(crate) static RESHAPE: Op = Op::new("Reshape", 1..=1, infer_reshape, reshape)
        .with_attrs(&[("shape", AttrType::Ints)])
        .with_axes(AxisMap::Listed(reshape_ways))
        .with_shape_in("shape")
        .with_batching(reshape_batch)
        .linear(Linearity::Joint)
        .with_view(View::AsARule(reshape_layout))
        .only_copying()
        .with_identities(&[Identity::Composes(|_, second| second.clone()), Identity::SameIfAlike])
        .with_primitive(is!(Reshape));

    pub(crate) static PERMUTE: Op = Op::new("Permute", 1..=1, infer_permute, permute)
        .with_attrs(&[("axes", AttrType::Ints)])
        .with_axes(AxisMap::Listed(permute_ways))
        .with_batching(permute_batch)
        .linear(Linearity::Joint)
        .with_view(View::STRIDED)
        .with_identities(&[Identity::Composes(permuted_twice), Identity::SameIf(keeps_order)])
        .with_primitive(|x, attrs| Some(Primitive::Permute { axes: permutation(attrs, x[0].rank()).ok()?.to_vec() }));

    pub(crate) static BROADCAST_TO: Op = Op::new("BroadcastTo", 1..=1, infer_broadcast, broadcast)
        .with_attrs(&[("shape", AttrType::Shape)])
        .with_axes(AxisMap::Broadcasting(0))
        .with_shape_in("shape")
        .linear(Linearity::Joint)
        .with_view(View::AsARule(|call, is_contiguous| Some(is_contiguous && call.input(0) == call.output())))
        .with_identities(&[Identity::SameIfAlike, Identity::Broadcasts])
        .with_primitive(is!(Broadcast));

    pub(crate) static FLIP: Op = Op::new("Flip", 1..=1, infer_flip, flip)
        .with_attrs(&[("axes", AttrType::Ints)])
        .with_axes(AxisMap::Along)
        .linear(Linearity::Joint)
        .with_view(View::STRIDED)
        .with_primitive(flip_primitive);

    pub(crate) static CONTIGUOUS: Op =
        Op::new("Contiguous", 1..=1, like_input, |call| Ok(vec![call.input(0).row_major()?.into_owned()]))
            .with_axes(AxisMap::Leading(0))
            .linear(Linearity::Joint)
            .with_tangent(tangent_of_first)
            .with_view(View::ByChance(|_, is_contiguous| is_contiguous.then_some(true)))
            .only_copying()
            .with_primitive(is!(Identity));

    pub(crate) static CAST: Op = Op::new("Cast", 1..=1, infer_cast, cast)
        .with_attrs(&[("dtype", AttrType::DType)])
        .with_axes(AxisMap::Leading(0))
        .linear(Linearity::Joint)
        .with_element_loop(Tensor::conversion)
        .with_view(View::ByChance(|call, is_contiguous| (*call.inputs[0] == call.outputs[0]).then_some(is_contiguous)))
        .with_identities(&[Identity::SameIfAlike])
        .with_primitive(|_, attrs| attrs.dtype("dtype").is_real().then_some(Primitive::Cast))
        .with_decomposition(cast_to_complex);

    pub(crate) static STOP_GRADIENT: Op = Op::new("StopGradient", 1..=1, like_input, identity)
        .making_constants()
        .with_axes(AxisMap::Leading(0))
        .with_view(View::WHOLE)
        .with_identities(&[Identity::SameIfAlike])
        .with_primitive(is!(Identity));
);

impl Tensor {
    /// The same elements, in row-major order, in another shape. One size may be -1, to be worked out.
    /// It copies only if no view can show them so.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let x = Tensor::zeros([2, 3, 4], DType::F32);
    /// let [batch, ..] = x.dims::<3>();
    /// assert_eq!(x.reshape((batch, -1)).shape(), [2, 12]);
    /// ```
    #[track_caller]
    pub fn reshape(&self, shape: impl Ints) -> Tensor {
        self.try_reshape(shape).or_panic()
    }

    /// [`reshape`](Self::reshape), with an error in place of the panic.
    #[track_caller]
    pub fn try_reshape(&self, shape: impl Ints) -> Result<Tensor> {
        try_run(&RESHAPE, [self.into()], attrs!(shape = shape.to_ints()))
    }

    /// A view whose axis `i` is this tensor's axis `axes[i]`.
    #[track_caller]
    pub fn permute(&self, axes: impl Ints) -> Tensor {
        run(&PERMUTE, [self.into()], attrs!(axes = axes.to_ints()))
    }

    /// A view with two axes swapped.
    #[track_caller]
    pub fn transpose(&self, first: isize, second: isize) -> Tensor {
        let mut axes: Vec<usize> = (0..self.rank()).collect();
        if self.rank() > 0 || !matches!((first, second), (0 | -1, 0 | -1)) {
            axes.swap(self.axis_for("Transpose", first), self.axis_for("Transpose", second));
        }
        self.permute(axes)
    }

    /// A view with the last two axes swapped: the transpose of each matrix in a batch.
    #[track_caller]
    pub fn t(&self) -> Tensor {
        self.transpose(-2, -1)
    }

    /// A view without an axis, whose size must be 1.
    #[track_caller]
    pub fn squeeze(&self, axis: isize) -> Tensor {
        let mut shape = self.shape().to_vec();
        if self.rank() > 0 || !matches!(axis, 0 | -1) {
            let size = shape.remove(self.axis_for("Squeeze", axis));
            if size != 1 {
                refuse("Squeeze", &[self], error!(InvalidArgument, "axis {axis} has size {size}, not 1"));
            }
        }
        self.reshape(shape)
    }

    /// A view with a new axis of size 1, at position `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Tensor {
        let mut shape = self.shape().to_vec();
        match axis_index(axis as i64, self.rank() + 1) {
            Ok(position) => shape.insert(position, 1),
            Err(error) => refuse("Unsqueeze", &[self], error),
        }
        self.reshape(shape)
    }

    /// A view that repeats this tensor to fill `shape`, by NumPy's rule.
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Tensor {
        run(&BROADCAST_TO, [self.into()], attrs!(shape = shape.as_ref()))
    }

    /// A view with the order of elements reversed along some axes.
    #[track_caller]
    pub fn flip(&self, axes: impl Ints) -> Tensor {
        run(&FLIP, [self.into()], attrs!(axes = axes.to_ints()))
    }

    /// The same values in row-major order with no gaps. It copies only if they are not so already.
    #[track_caller]
    pub fn contiguous(&self) -> Tensor {
        run(&CONTIGUOUS, [self.into()], attrs!())
    }

    /// Converts the elements as Rust's `as` does, with nonzero as true. Gradients pass between float and complex
    /// dtypes.
    ///
    /// # Panics
    /// From a complex dtype to a real one. Use [`real`](Self::real) or [`abs`](Self::abs).
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Tensor {
        run(&CAST, [self.into()], attrs!(dtype = dtype))
    }

    /// The same values, as a constant through which no gradient passes.
    #[track_caller]
    pub fn stop_gradient(&self) -> Tensor {
        run(&STOP_GRADIENT, [self.into()], attrs!())
    }

    /// [`cast`](Self::cast), with no op where none is needed.
    #[track_caller]
    pub(crate) fn into_dtype(self, dtype: DType) -> Tensor {
        if self.dtype() == dtype { self } else { self.cast(dtype) }
    }

    /// As f64 or c128.
    #[track_caller]
    pub(crate) fn into_widest(self) -> Tensor {
        let dtype = self.dtype().widest();
        self.into_dtype(dtype)
    }

    /// Half floats as f32, for a function composed of several ops, which should round only once.
    #[track_caller]
    pub(crate) fn widened(&self) -> Tensor {
        self.clone().into_dtype(self.dtype().widened())
    }

    /// The result of a composed loss, statistic or normalisation of values in `dtype`. Mixed precision keeps it in f32.
    #[track_caller]
    pub(crate) fn rounded_to(self, dtype: DType) -> Tensor {
        self.into_dtype(crate::eager::autocast::full(dtype))
    }

    /// The position of an axis given to the composed function `name`.
    #[track_caller]
    pub(crate) fn axis_for(&self, name: &str, axis: isize) -> usize {
        match axis_index(axis as i64, self.rank()) {
            Ok(index) => index,
            Err(error) => refuse(name, &[self], error),
        }
    }
}

fn infer_reshape(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (sizes, numel) = (attrs.ints("shape"), inputs[0].numel());
    let open = sizes.iter().filter(|&&size| size == -1).count();
    ensure!(
        open <= 1 && sizes.iter().all(|&size| size >= -1),
        "the shape {sizes:?} may have one -1, and no other negative"
    );
    let known = sizes.iter().fold(1usize, |product, &size| product.saturating_mul(size.unsigned_abs() as usize));
    ensure!(open == 0 || known != 0, "the -1 in {sizes:?} could be any size, since another is 0");
    ensure!(if open == 1 { numel % known == 0 } else { numel == known }, "{numel} elements do not fit shape {sizes:?}");
    let shape: Shape = sizes.iter().map(|&size| if size == -1 { numel / known } else { size as usize }).collect();
    Ok(vec![inputs[0].with_shape(shape)])
}

fn reshape(call: &mut Call) -> Result<Vec<Tensor>> {
    let (x, shape) = (call.input(0), call.outputs[0].shape());
    Ok(vec![match layout::reshaped_strides(x.shape(), x.strides(), shape) {
        Some(strides) => x.view(shape, strides, 0),
        None => x.copied()?.view(shape, layout::row_major(shape), 0),
    }])
}

/// Two axes with as many elements outside them cut the elements alike.
fn reshape_ways(call: &CallSpec) -> Vec<Way> {
    let outside = |shape: &[usize], axis: usize| shape[..axis].iter().product::<usize>();
    let (from, to) = (call.input(0), call.output());
    let pairs = (0..to.len()).flat_map(|new| (0..from.len()).map(move |old| (old, new)));
    let alike = pairs.filter(|&(old, new)| outside(from, old) == outside(to, new));
    alike.map(|(old, new)| Way::new(&[Cut(old)], &[Cut(new)])).collect()
}

fn reshape_batch(batch: &mut Batch) -> Batched {
    batch.run_leading(&RESHAPE.attrs_for_shape(batch.attrs(), &batch.of_each(batch.example.output())))
}

fn reshape_layout(call: &CallSpec, is_contiguous: bool) -> Option<bool> {
    let is_long = |size: &&usize| **size != 1;
    let keeps_long_axes = call.input(0).iter().filter(is_long).eq(call.output().iter().filter(is_long));
    (is_contiguous || keeps_long_axes).then_some(is_contiguous)
}

pub(crate) fn permutation(attrs: &Attrs, rank: usize) -> Result<Shape> {
    let axes = attrs.ints("axes");
    ensure!(axes.len() == rank, "the axes {axes:?} must name each of the {rank} once");
    axis_mask(axes, rank)?;
    axes.iter().map(|&axis| axis_index(axis, rank)).collect()
}

fn infer_permute(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let x = inputs[0];
    Ok(vec![x.with_shape(permutation(attrs, x.rank())?.iter().map(|&axis| x.shape()[axis]).collect::<Shape>())])
}

fn permute(call: &mut Call) -> Result<Vec<Tensor>> {
    Ok(vec![call.input(0).permuted(&permutation(call.attrs, call.input(0).rank())?)])
}

/// [`permutation`] for attributes that inference has accepted.
fn order(attrs: &Attrs) -> Vec<i64> {
    let axes = attrs.ints("axes");
    axes.iter().map(|axis| axis.rem_euclid(axes.len() as i64)).collect()
}

fn permute_ways(call: &CallSpec) -> Vec<Way> {
    order(call.attrs).iter().enumerate().map(|(to, &from)| Way::new(&[Cut(from as usize)], &[Cut(to)])).collect()
}

fn permute_batch(batch: &mut Batch) -> Batched {
    let axes: Vec<_> = [0].into_iter().chain(order(batch.attrs()).iter().map(|axis| axis + 1)).collect();
    batch.run_leading(&attrs!(axes = axes))
}

fn permuted_twice(first: &Attrs, second: &Attrs) -> Attrs {
    let first = order(first);
    attrs!(axes = order(second).iter().map(|&axis| first[axis as usize]).collect::<Vec<_>>())
}

fn keeps_order(attrs: &Attrs) -> bool {
    order(attrs).is_sorted()
}

fn infer_broadcast(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (from, to) = (inputs[0].shape(), attrs.shape("shape"));
    ensure!(layout::broadcast_shapes(from, to).is_ok_and(|both| *both == *to), "{from:?} does not broadcast to {to:?}");
    Ok(vec![inputs[0].with_shape(to)])
}

fn broadcast(call: &mut Call) -> Result<Vec<Tensor>> {
    let (x, shape) = (call.input(0), call.outputs[0].shape());
    Ok(vec![x.view(shape, layout::broadcast_strides(x.shape(), x.strides(), shape), 0)])
}

fn infer_flip(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    axis_mask(attrs.ints("axes"), inputs[0].rank())?;
    like_input(inputs, attrs)
}

fn flip_primitive(inputs: &[&Spec], attrs: &Attrs) -> Option<Primitive> {
    let axes = listed_axes(attrs.ints("axes"), inputs[0].rank());
    Some(if axes.is_empty() { Primitive::Identity } else { Primitive::Reverse { axes } })
}

fn flip(call: &mut Call) -> Result<Vec<Tensor>> {
    let x = call.input(0);
    let (mut strides, mut offset) = (layout::Strides::from_slice(x.strides()), 0);
    for (axis, flipped) in axis_mask(call.attrs.ints("axes"), x.rank())?.into_iter().enumerate() {
        if flipped {
            offset += (x.shape()[axis] as isize - 1) * strides[axis];
            strides[axis] = -strides[axis];
        }
    }
    Ok(vec![x.view(x.shape(), strides, offset)])
}

fn infer_cast(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    inputs[0].dtype().check_conversion(attrs.dtype("dtype"))?;
    Ok(vec![inputs[0].with_dtype(attrs.dtype("dtype"))])
}

fn cast_to_complex(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, part) = (&inputs[0], attrs.dtype("dtype").part());
    Ok(vec![match x.dtype() {
        dtype if dtype == attrs.dtype("dtype") => x.clone(),
        dtype if dtype.is_complex() => Tensor::complex(x.real().cast(part), x.imag().cast(part)),
        _ => Tensor::complex(x.cast(part), 0.0),
    }])
}

fn cast(call: &mut Call) -> Result<Vec<Tensor>> {
    if call.input(0).spec() == &call.outputs[0] {
        return identity(call);
    }
    let mut out = allocate_like_inputs(&call.outputs[0], call)?;
    out.copy_from(call.input(0));
    Ok(vec![out])
}
