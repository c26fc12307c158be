//! What ops take where they need a tensor.

use num_complex::Complex;

use crate::eager::pointwise::Signature;
use crate::eager::run_beside_f32;
use crate::eager::{Attrs, Input, Op, attrs, execute, run, run_all};
use crate::error::{OrPanic, Result, ensure};
use crate::tensor::{AnyElement, Convert, DType, Tensor, with_element};

/// A `Tensor`, `&Tensor`, `&Variable` or [`Scalar`]. A tensor passed by value may lend its memory to the result.
pub trait Operand: IntoInput {}

impl<T: IntoInput> Operand for T {}

pub trait IntoInput {
    /// A tensor's dtype; for a scalar, the one that it takes when no tensor is beside it.
    fn dtype(&self) -> DType;

    fn is_scalar(&self) -> bool {
        self.literal().is_some()
    }

    /// The value of a real scalar.
    fn literal(&self) -> Option<f64> {
        None
    }

    /// The value of a scalar that stands beside half floats, which may not be able to hold it.
    #[inline(always)]
    fn beside_halves(&self, dtype: DType) -> Option<f64> {
        if dtype.is_half() { self.literal() } else { None }
    }

    #[track_caller]
    fn into_input<'a>(self, dtype: DType) -> Input<'a>
    where
        Self: 'a;
}

/// An [`Operand`] that may be left out: `None`, an `Option<Tensor>` or an `&Option<Variable>`.
pub trait MaybeOperand: IntoOptionalInput {}

impl<T: IntoOptionalInput> MaybeOperand for T {}

pub trait IntoOptionalInput {
    #[track_caller]
    fn into_optional_input<'a>(self, dtype: DType) -> Option<Input<'a>>
    where
        Self: 'a;
}

impl<T: IntoInput> IntoOptionalInput for T {
    fn into_optional_input<'a>(self, dtype: DType) -> Option<Input<'a>>
    where
        Self: 'a,
    {
        Some(self.into_input(dtype))
    }
}

/// With only one kind of `Option`, a bare `None` needs no type.
impl IntoOptionalInput for Option<Tensor> {
    fn into_optional_input<'a>(self, _: DType) -> Option<Input<'a>> {
        self.map(Input::Owned)
    }
}

impl IntoInput for Tensor {
    fn dtype(&self) -> DType {
        self.dtype()
    }

    #[inline]
    fn into_input<'a>(self, _: DType) -> Input<'a> {
        Input::Owned(self)
    }
}

impl IntoInput for &Tensor {
    fn dtype(&self) -> DType {
        Tensor::dtype(self)
    }

    #[inline]
    fn into_input<'a>(self, _: DType) -> Input<'a>
    where
        Self: 'a,
    {
        Input::Borrowed(self)
    }
}

impl<'a> From<&'a Tensor> for Input<'a> {
    #[inline]
    fn from(tensor: &'a Tensor) -> Self {
        Input::Borrowed(tensor)
    }
}

impl From<Tensor> for Input<'_> {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        Input::Owned(tensor)
    }
}

/// A Rust number or `bool`. It takes the dtype of the tensor beside it, but a float never becomes an integer, nor a
/// [`Complex`] a real number. In arithmetic on half floats it counts as an f32, and only the result is rounded.
pub trait Scalar: Operand + Copy {}

macro_rules! scalars {
    ($($type:ty, $dtype:ident, |$value:ident, $to:ident| $convert:expr;)+) => {$(
        impl Scalar for $type {}

        impl IntoInput for $type {
            fn dtype(&self) -> DType {
                DType::$dtype
            }

            fn literal(&self) -> Option<f64> {
                let ($value, $to) = (*self, DType::F64);
                $convert.ok().map(|scalar: Tensor| scalar.values()[0])
            }

            #[inline]
            fn into_input<'a>(self, $to: DType) -> Input<'a> {
                let $value = self;
                Input::Owned($convert.or_panic())
            }
        }
    )+};
}

scalars! {
    f64, F64, |value, dtype| float(value, dtype);
    f32, F32, |value, dtype| float(value.into(), dtype);
    i32, I32, |value, dtype| integer(value.into(), dtype);
    i64, I64, |value, dtype| integer(value.into(), dtype);
    u8, U8, |value, dtype| integer(value.into(), dtype);
    usize, I64, |value, dtype| integer(value as i128, dtype);
    bool, Bool, |value, dtype| integer(value.into(), dtype);
}

impl<T: Copy> Scalar for Complex<T> where Self: AnyElement {}

impl<T> IntoInput for Complex<T>
where
    Self: AnyElement,
{
    fn dtype(&self) -> DType {
        Self::TYPE
    }

    fn is_scalar(&self) -> bool {
        true
    }

    fn into_input<'a>(self, dtype: DType) -> Input<'a>
    where
        Self: 'a,
    {
        Input::Owned(complex(self.convert(), dtype).or_panic())
    }
}

fn complex(value: Complex<f64>, dtype: DType) -> Result<Tensor> {
    ensure!(dtype.is_complex(), "the complex number {value} stands beside a tensor of {dtype}: `cast` that first");
    Ok(Tensor::complex_scalar(value, dtype))
}

fn float(value: f64, dtype: DType) -> Result<Tensor> {
    ensure!(
        dtype.is_differentiable(),
        "the float {value:?} stands beside a tensor of {dtype}: write an integer, or `cast` it"
    );
    Ok(Tensor::scalar(value, dtype))
}

fn integer(value: i128, dtype: DType) -> Result<Tensor> {
    let (least, most) = match dtype {
        DType::I64 => (i64::MIN, i64::MAX),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        DType::U8 => (0, 255),
        DType::Bool => (0, 1),
        DType::F32 | DType::F64 | DType::F16 | DType::BF16 | DType::C64 | DType::C128 => {
            return float(value as f64, dtype);
        }
    };
    ensure!((least.into()..=most.into()).contains(&value), "{value} does not fit {dtype}, the dtype beside it");
    Ok(Tensor::scalar(value as i64, dtype))
}

/// Runs an op on two operands. A scalar takes the other's dtype.
#[track_caller]
#[inline]
pub(crate) fn run_binary(op: &'static Op, left: impl Operand, right: impl Operand) -> Tensor {
    let (left_dtype, right_dtype) = (left.dtype(), right.dtype());
    let scalars = [left.beside_halves(right_dtype), right.beside_halves(left_dtype)];
    run_with_scalars(op, [left.into_input(right_dtype), right.into_input(left_dtype)], scalars)
}

/// Runs an elementwise op, given the values of those inputs that were scalars [beside halves](IntoInput::beside_halves).
#[track_caller]
#[inline(always)]
pub(super) fn run_with_scalars<const N: usize>(
    op: &'static Op,
    inputs: [Input; N],
    scalars: [Option<f64>; N],
) -> Tensor {
    if scalars.iter().any(Option::is_some)
        && let Some(result) = with_unrounded(op, &inputs, &scalars)
    {
        return result;
    }
    run(op, inputs, attrs!())
}

/// The op in f32, rounded once, if a scalar would otherwise lose something.
#[track_caller]
fn with_unrounded(op: &'static Op, inputs: &[Input], scalars: &[Option<f64>]) -> Option<Tensor> {
    let (dtype, compares) = (inputs[0].dtype(), op.as_pointwise()?.signature == Signature::Predicate);
    let is_lost = |&value: &f64| nearest(value, dtype) != if compares { as_bound(value, dtype) } else { value };
    if !scalars.iter().flatten().any(is_lost) {
        return None;
    }
    let result_dtype = if compares { DType::Bool } else { dtype };
    if let Some(result) = run_beside_f32(op, &mut with_f32_scalars(inputs, scalars, false)?, result_dtype) {
        return Some(result);
    }
    let result = run_all(op, unrounded(inputs, scalars)?, attrs!()).or_panic().remove(0);
    Some(if compares { result } else { result.into_dtype(dtype) })
}

/// The inputs as f32, with the scalars among them as they were given. `None` unless all are one kind of half float.
#[track_caller]
pub(super) fn unrounded<'a>(inputs: &[Input], scalars: &[Option<f64>]) -> Option<Vec<Input<'a>>> {
    with_f32_scalars(inputs, scalars, true)
}

#[track_caller]
fn with_f32_scalars<'a>(inputs: &[Input], scalars: &[Option<f64>], widen: bool) -> Option<Vec<Input<'a>>> {
    if inputs.iter().any(|input| !input.dtype().is_half() || input.dtype() != inputs[0].dtype()) {
        return None;
    }
    let mut wide = Vec::new();
    for (input, scalar) in inputs.iter().zip(scalars) {
        wide.push(Input::Owned(match *scalar {
            Some(value) => Tensor::new(value as f32),
            None if widen => input.widened(),
            None => Tensor::clone(input),
        }));
    }
    Some(wide)
}

pub(super) fn nearest(value: f64, dtype: DType) -> f64 {
    with_element!(dtype, T => T::from_float(value).convert())
}

/// What a number stands for when floats are compared with it: its nearest value in their dtype, or else a stored 0.1
/// would not equal 0.1. Past the dtype's range there is no near value, and it stands for itself.
pub(super) fn as_bound(value: f64, dtype: DType) -> f64 {
    let rounded = nearest(value, dtype);
    if (rounded - value).abs() <= value.abs() / 256.0 { rounded } else { value }
}

/// `target = op(target, right)`, in place where possible. If it panics, `target` is unchanged.
#[track_caller]
pub(crate) fn try_update(op: &'static Op, target: &mut Tensor, right: Input, attrs: &Attrs) -> Result<()> {
    let mut inputs = [Input::Owned(std::mem::replace(target, Tensor::from_bits(0, DType::Bool))), right];
    match execute(op, &mut inputs, attrs, std::panic::Location::caller()) {
        Ok(mut outputs) => *target = outputs.remove(0),
        Err(error) => {
            let [unchanged, _] = inputs;
            *target = unchanged.into_owned();
            return Err(error);
        }
    }
    Ok(())
}
