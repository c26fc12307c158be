//! Discrete Fourier transforms, scaled as in NumPy.
//!
//! Each op's adjoint is another of them with the same `normalized`, so no gradient holds a number that depends on a size.

use num_complex::Complex;

use super::args::{axis_index, listed_axes};
use super::decomposing::{replacing_axis, with_trailing_axes};
use super::{Ints, or_refuse};
use crate::eager::facts::{Autocast, AxisMap, CallSpec, Linearity};
use crate::eager::{AttrType, Attrs, Call, Op, Primitive, attrs, autocast, define_ops, run};
use crate::error::{Result, ensure};
use crate::kernels::fourier::{self, Part, Weights};
use crate::kernels::pool::ensure_room;
use crate::tensor::{AnyElement, DType, Element, Spec, Tensor};

const AXES: (&str, AttrType) = ("axes", AttrType::Ints);
const NORMALIZED: (&str, AttrType) = ("normalized", AttrType::Bool);

macro_rules! transform {
    ($name:literal, $infer:ident, $kernel:ident) => {
        Op::new($name, 1..=1, $infer, |call| match call.input(0).dtype().part() {
            _ if call.outputs[0].numel() == 0 => Ok(vec![Tensor::allocate(&call.outputs[0])?]),
            DType::F32 => Ok(vec![$kernel::<f32>(call)?]),
            _ => Ok(vec![$kernel::<f64>(call)?]),
        })
        .with_axes(AxisMap::Along)
        .linear(Linearity::Joint)
        .with_flops(flops)
        .with_autocast(Autocast::Full)
    };
}

define_ops!(
    /// If `normalized`, it divides by the number of elements in each transform.
    pub(crate) static FFT: Op = transform!("Fft", infer_fft, fft)
        .with_attrs(&[AXES, ("inverse", AttrType::Bool), NORMALIZED])
        .with_primitive(|x, attrs| {
            let axes = listed_axes(attrs.ints("axes"), x[0].rank());
            (!attrs.bool("inverse") && !attrs.bool("normalized")).then_some(Primitive::Fft { axes })
        })
        .with_decomposition(decompose_fft);

    /// If `normalized` it does the same, and also doubles each frequency whose mirror image is left out.
    pub(crate) static RFFT: Op =
        transform!("Rfft", infer_rfft, rfft).with_attrs(&[AXES, NORMALIZED]).with_decomposition(decompose_rfft);

    /// The adjoint of `Rfft`, for a signal whose last transformed axis has this `length`.
    pub(crate) static IRFFT: Op = transform!("Irfft", infer_irfft, irfft)
        .with_attrs(&[AXES, ("length", AttrType::Int), NORMALIZED])
        .with_decomposition(decompose_irfft);
);

impl Tensor {
    /// The discrete Fourier transform over some axes, of any lengths: `y[k] = Σ x[t] exp(-2πi k t / n)` along each.
    /// f32s give c64, and f64s c128.
    ///
    /// ```
    /// use gradtape::{Complex, prelude::*};
    ///
    /// let x = Tensor::new([1.0, 2.0, 3.0, 4.0]);
    /// assert_eq!(x.fft(-1).at(1).item::<Complex<f64>>(), Complex::new(-2.0, 2.0));
    /// assert_eq!(x.fft(-1).ifft(-1).real(), x);
    /// assert_eq!(x.rfft(-1), x.fft(-1).at(..3));
    /// assert_eq!(x.rfft(-1).irfft(-1, 4), x);
    /// ```
    ///
    /// # Panics
    /// If the dtype is not f32, f64 or complex, or an axis is out of range, repeated or empty.
    #[track_caller]
    pub fn fft(&self, axes: impl Ints) -> Tensor {
        self.made_complex("Fft").transformed(&axes.to_ints(), false, false)
    }

    /// The inverse of [`fft`](Self::fft), which divides by the number of elements in each transform.
    #[track_caller]
    pub fn ifft(&self, axes: impl Ints) -> Tensor {
        self.made_complex("Ifft").transformed(&axes.to_ints(), true, true)
    }

    /// The [`fft`](Self::fft) of real numbers, in half the time. Along the last of `axes` it keeps only the first
    /// `n / 2 + 1` frequencies, of which the rest are mirror images.
    ///
    /// # Panics
    /// If the dtype is not f32 or f64, there is no axis, or one is out of range, repeated or empty.
    #[track_caller]
    pub fn rfft(&self, axes: impl Ints) -> Tensor {
        run(&RFFT, [self.into()], attrs!(axes = axes.to_ints(), normalized = false))
    }

    /// The inverse of [`rfft`](Self::rfft): the real signal that has these `sizes` along `axes`. As in NumPy, an axis
    /// with too many frequencies is cut, one with too few is padded with zeros, and imaginary parts that no real signal
    /// could give are ignored.
    ///
    /// # Panics
    /// As for [`fft`](Self::fft), and unless there is one positive size for each of at least one axis.
    #[track_caller]
    pub fn irfft(&self, axes: impl Ints, sizes: impl Ints) -> Tensor {
        let (axes, sizes) = (axes.to_ints(), sizes.to_ints());
        let (widths, mut z) =
            (or_refuse("Irfft", &[self], padding(self.spec(), &axes, &sizes)), self.made_complex("Irfft"));
        if widths.iter().any(|width| width[1] != 0) {
            z = z.pad(widths, 0.0);
        }
        run(&IRFFT, [z.into()], attrs!(axes = axes, length = sizes[sizes.len() - 1], normalized = true))
    }

    #[track_caller]
    fn made_complex(&self, name: &str) -> Tensor {
        self.clone().into_dtype(or_refuse(name, &[self], autocast::full(self.dtype()).complex()))
    }

    #[track_caller]
    fn transformed(self, axes: &[i64], inverse: bool, normalized: bool) -> Tensor {
        run(&FFT, [self.into()], attrs!(axes = axes, inverse = inverse, normalized = normalized))
    }
}

/// The positions of the axes, in the order given.
fn positions(shape: &[usize], axes: &[i64]) -> Result<Vec<usize>> {
    let positions = axes.iter().map(|&axis| axis_index(axis, shape.len())).collect::<Result<Vec<_>>>()?;
    for (index, &axis) in positions.iter().enumerate() {
        ensure!(!positions[..index].contains(&axis), "axis {axis} appears twice in {axes:?}");
        ensure!(shape[axis] > 0, "there are no elements along axis {axis}");
    }
    Ok(positions)
}

/// The position of the axis of which a real signal's transform keeps half.
pub(crate) fn halved_axis(shape: &[usize], axes: &[i64]) -> Result<usize> {
    ensure!(!axes.is_empty(), "it needs an axis");
    Ok(positions(shape, axes)?[axes.len() - 1])
}

/// What `pad` must do to a spectrum for it to be that of a real signal of these sizes.
fn padding(spec: &Spec, axes: &[i64], sizes: &[i64]) -> Result<Vec<[i64; 2]>> {
    let (halved, mut widths) = (halved_axis(spec.shape(), axes)?, vec![[0, 0]; spec.rank()]);
    let fit = sizes.len() == axes.len() && sizes.iter().all(|&size| size > 0);
    ensure!(fit, "the axes {axes:?} need one positive size each, but the sizes are {sizes:?}");
    for (axis, &size) in positions(spec.shape(), axes)?.into_iter().zip(sizes) {
        widths[axis][1] = if axis == halved { size / 2 + 1 } else { size } - spec.shape()[axis] as i64;
    }
    Ok(widths)
}

fn infer_fft(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    ensure!(inputs[0].dtype().is_complex(), "it takes complex numbers: `cast` first");
    positions(inputs[0].shape(), attrs.ints("axes"))?;
    Ok(vec![inputs[0].clone()])
}

fn infer_rfft(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (shape, dtype) = (inputs[0].shape(), inputs[0].dtype());
    ensure!(dtype.is_real(), "it takes real numbers: use `fft` for {dtype}");
    let axis = halved_axis(shape, attrs.ints("axes"))?;
    Ok(vec![Spec::new(replacing_axis(shape, axis, &[shape[axis] / 2 + 1]), dtype.complex()?)])
}

fn infer_irfft(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let spec = infer_fft(inputs, attrs)?.remove(0);
    let axis = halved_axis(spec.shape(), attrs.ints("axes"))?;
    let (len, frequencies) = (usize::try_from(attrs.int("length")).unwrap_or(0), spec.shape()[axis]);
    ensure!(len > 0 && len / 2 + 1 == frequencies, "no signal of length {len} has {frequencies} frequencies");
    Ok(vec![Spec::new(replacing_axis(spec.shape(), axis, &[len]), spec.dtype().part())])
}

/// How many elements of a signal of this shape make one transform.
fn count(shape: &[usize], attrs: &Attrs) -> usize {
    listed_axes(attrs.ints("axes"), shape.len()).iter().map(|&axis| shape[axis]).product()
}

/// The customary `5 n log₂ n`, or half that for a real signal.
fn flops(call: &CallSpec) -> u128 {
    let signal = if call.outputs[0].dtype().is_real() { &call.outputs[0] } else { call.inputs[0] };
    (2.5 * signal.real_count() as f64 * (count(signal.shape(), call.attrs) as f64).log2()) as u128
}

/// For a signal of this shape.
fn weights(shape: &[usize], attrs: &Attrs) -> Weights<f64> {
    let share = 1.0 / count(shape, attrs) as f64;
    if attrs.bool("normalized") {
        Weights { alone: share, paired: 2.0 * share }
    } else {
        Weights { alone: 1.0, paired: 1.0 }
    }
}

/// Plans are not allocated in a way that can fail, and that of a prime length holds several lines.
fn ensure_room_for_plans(signal: &Spec, attrs: &Attrs) -> Result<()> {
    let longest = listed_axes(attrs.ints("axes"), signal.rank()).iter().map(|&axis| signal.shape()[axis]).max();
    ensure_room(longest.unwrap_or(0), 8 * signal.dtype().part().size(), "elements in a transform")
}

fn fft<T: Part>(call: &mut Call) -> Result<Tensor>
where
    Complex<T>: AnyElement,
{
    let (spec, attrs) = (&call.outputs[0], call.attrs);
    ensure_room_for_plans(spec, attrs)?;
    let own = if call.input(0).is_contiguous() { call.reuse(0) } else { Some(call.input(0).copied()?) };
    let (axes, scale) = (listed_axes(attrs.ints("axes"), spec.rank()), T::of(weights(spec.shape(), attrs).alone));
    let source = own.is_none().then(|| call.input(0).values());
    let mut out = own.map_or_else(|| Tensor::allocate(spec), Ok)?;
    fourier::transform(source, out.values_mut(), (spec.shape(), &axes), attrs.bool("inverse"), scale);
    Ok(out)
}

/// How a real signal is laid out for its transform: with the halved axis last.
struct Rows<T> {
    /// It swaps that axis with the last, and so is its own inverse.
    order: Vec<usize>,
    /// The other transformed axes, after the swap.
    others: Vec<usize>,
    len: usize,
    weights: Weights<T>,
}

impl<T: Part> Rows<T> {
    fn of(signal: &Spec, attrs: &Attrs) -> Result<Self> {
        ensure_room_for_plans(signal, attrs)?;
        let (shape, axes) = (signal.shape(), attrs.ints("axes"));
        let (halved, last, mut order) = (halved_axis(shape, axes)?, shape.len() - 1, Vec::from_iter(0..shape.len()));
        order.swap(halved, last);
        let (listed, Weights { alone, paired }) = (listed_axes(axes, shape.len()), weights(shape, attrs));
        let others = (0..last).filter(|&axis| listed.contains(&order[axis])).collect();
        Ok(Self { order, others, len: shape[halved], weights: Weights { alone: T::of(alone), paired: T::of(paired) } })
    }

    fn allocate(&self, spec: &Spec) -> Result<Tensor> {
        Tensor::allocate(&spec.with_shape(Vec::from_iter(self.order.iter().map(|&axis| spec.shape()[axis]))))
    }
}

fn rfft<T: Part + Element>(call: &mut Call) -> Result<Tensor>
where
    Complex<T>: AnyElement,
{
    let rows = Rows::<T>::of(call.input(0).spec(), call.attrs)?;
    let (x, mut out) = (call.input(0).permuted(&rows.order), rows.allocate(&call.outputs[0])?);
    let shape = out.shape().to_vec();
    fourier::of_real_rows(x.row_major()?.values(), rows.len, rows.weights, out.values_mut());
    fourier::transform(None, out.values_mut(), (&shape, &rows.others), false, T::one());
    Ok(out.permuted(&rows.order))
}

fn irfft<T: Part + Element>(call: &mut Call) -> Result<Tensor>
where
    Complex<T>: AnyElement,
{
    let rows = Rows::<T>::of(&call.outputs[0], call.attrs)?;
    let (mut z, mut out) =
        (call.input(0).permuted(&rows.order).row_major()?.into_owned(), rows.allocate(&call.outputs[0])?);
    if !rows.others.is_empty() {
        let mut next = Tensor::allocate(z.spec())?;
        fourier::transform(Some(z.values()), next.values_mut(), (z.shape(), &rows.others), true, T::one());
        z = next;
    }
    fourier::to_real_rows(z.values(), rows.len, rows.weights, out.values_mut());
    Ok(out.permuted(&rows.order))
}

fn decompose_fft(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let turned = |z: &Tensor| if attrs.bool("inverse") { z.conj() } else { z.clone() };
    let (z, share) = (turned(&turned(&inputs[0]).fft(attrs.ints("axes"))), weights(inputs[0].shape(), attrs).alone);
    Ok(vec![Tensor::complex(z.real() * share, z.imag() * share)])
}

/// Half a spectrum, times the weights for a signal of this shape.
fn weighted(z: &Tensor, signal: &[usize], axis: usize, attrs: &Attrs) -> Tensor {
    let (frequencies, Weights { alone, paired }) = (Tensor::iota(z.shape()[axis]), weights(signal, attrs));
    let is_alone = frequencies.eq(0).logical_or((frequencies * 2).eq(signal[axis]));
    let weights =
        with_trailing_axes(&is_alone.select(Tensor::scalar(alone, z.dtype().part()), paired), z.rank() - 1 - axis);
    Tensor::complex(z.real() * &weights, z.imag() * weights)
}

fn decompose_rfft(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, axes) = (&inputs[0], attrs.ints("axes"));
    let axis = halved_axis(x.shape(), axes)?;
    let half = x.fft(axis).narrow(axis as isize, 0, x.shape()[axis] / 2 + 1).fft(&axes[..axes.len() - 1]);
    Ok(vec![if attrs.bool("normalized") { weighted(&half, x.shape(), axis, attrs) } else { half }])
}

fn decompose_irfft(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (axes, signal) = (attrs.ints("axes"), infer_irfft(&[inputs[0].spec()], attrs)?.remove(0));
    let axis = halved_axis(signal.shape(), axes)?;
    let half = weighted(&inputs[0], signal.shape(), axis, attrs).conj().fft(&axes[..axes.len() - 1]);
    Ok(vec![half.spread_along(axis, signal.shape()[axis], [0, 1], 0.0).fft(axis).real()])
}
