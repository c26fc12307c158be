//! Random numbers. One stateful op takes the next stream from a generator; pure ops turn a stream into values.
//!
//! The pure ops also take many streams, as `[.., 2]`, and then stack what each would give.

use super::Variable;
use super::valueless::valueless;
use super::variable::{Kind, VariableCell, assign_through, read_through};
use crate::eager::context::Modes;
use crate::eager::facts::AxisMap;
use crate::eager::{AttrType, Attrs, Call, Effect, Op, attrs, define_ops, run};
use crate::error::{Result, ensure, error};
use crate::kernels::random;
use crate::ops::decomposing::is;
use crate::tensor::{DType, Element, Spec, Tensor};

const OUTPUT: &[(&str, AttrType)] = &[("shape", AttrType::Shape), ("dtype", AttrType::DType)];

define_ops!(
    pub(crate) static NEXT_STREAM: Op = Op::new("NextStream", 1..=1, infer_stream, next_stream)
        .with_effect(Effect::Updates { operands: 0 })
        .with_axes(AxisMap::Indivisible)
        .with_decomposition(decompose_next_stream);

    pub(crate) static RANDOM_BITS: Op = Op::new("RandomBits", 1..=1, infer_bits, bits)
        .with_attrs(&[("shape", AttrType::Shape)])
        .with_axes(AxisMap::Leading(1))
        .with_primitive(is!(RandomBits));

    pub(crate) static RANDOM_UNIFORM: Op = Op::new("RandomUniform", 1..=1, infer_floats, uniform)
        .with_attrs(OUTPUT)
        .with_axes(AxisMap::Leading(1))
        .with_decomposition(decompose_uniform);

    pub(crate) static RANDOM_NORMAL: Op = Op::new("RandomNormal", 1..=1, infer_floats, normal)
        .with_attrs(OUTPUT)
        .with_axes(AxisMap::Leading(1))
        .with_decomposition(decompose_normal);
);

/// A seeded random generator. Clones share its state.
///
/// It is counter-based (Philox4x32-10): a value depends on the seed, on how many draws came before, and on its place
/// in the tensor, and never on the number of threads.
///
/// ```
/// use gradtape::prelude::*;
///
/// let (a, b) = (Rng::new(7), Rng::new(7));
/// assert_eq!(a.normal([2, 3], DType::F32), b.normal([2, 3], DType::F32));
/// ```
#[derive(Clone, Debug)]
pub struct Rng {
    /// The key, and the number of draws so far.
    state: Variable,
}

crate::module!(Rng { state });

impl Rng {
    /// A generator that gives the same values whenever it has the same seed.
    pub fn new(seed: u64) -> Self {
        Self { state: Variable::of_kind(Kind::Generator, Tensor::new([seed as i64, 0])) }
    }

    /// A new generator, independent of this one and of its other children. It counts as one draw.
    #[track_caller]
    pub fn split(&self) -> Self {
        Self { state: Variable::of_kind(Kind::Generator, self.bits(&[2])) }
    }

    /// The generator whose state has this handle.
    pub(crate) fn from_handle(handle: &Tensor) -> Option<Self> {
        Variable::from_handle(handle).filter(|state| state.kind() == Kind::Generator).map(|state| Self { state })
    }

    /// Floats that are uniform in [0, 1).
    #[track_caller]
    pub fn uniform(&self, shape: impl AsRef<[usize]>, dtype: DType) -> Tensor {
        self.floats(&RANDOM_UNIFORM, shape.as_ref(), dtype)
    }

    /// Floats from the normal distribution with mean 0 and variance 1.
    #[track_caller]
    pub fn normal(&self, shape: impl AsRef<[usize]>, dtype: DType) -> Tensor {
        self.floats(&RANDOM_NORMAL, shape.as_ref(), dtype)
    }

    #[track_caller]
    fn floats(&self, op: &'static Op, shape: &[usize], dtype: DType) -> Tensor {
        let (stream, attrs) = (self.next_stream(), attrs!(shape = shape, dtype = dtype));
        match Modes::current().without_values.then(|| op.infer(&[stream.spec()], &attrs)) {
            Some(Ok(mut specs)) => valueless(specs.remove(0)),
            _ => run(op, [stream.into()], attrs),
        }
    }

    /// i64s that are uniform over their whole range.
    #[track_caller]
    pub(crate) fn bits(&self, shape: &[usize]) -> Tensor {
        run(&RANDOM_BITS, [self.next_stream().into()], attrs!(shape = shape))
    }

    /// The input of a pure random op.
    #[track_caller]
    pub(crate) fn next_stream(&self) -> Tensor {
        run(&NEXT_STREAM, [self.state.handle().into()], attrs!())
    }
}

fn infer_stream(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    let stream = Spec::new([2], DType::I64);
    ensure!(*inputs[0] == stream, "a random stream must be {stream}");
    Ok(vec![stream])
}

/// The axes of a tensor of streams that say how many there are.
pub(crate) fn stream_axes(streams: &Spec) -> Result<&[usize]> {
    match (streams.shape(), streams.dtype()) {
        ([axes @ .., 2], DType::I64) => Ok(axes),
        _ => Err(error!(InvalidArgument, "a random stream must be i64[2]")),
    }
}

/// The output of a pure random op that draws its attribute `shape` from each stream.
pub(crate) fn infer_draws(streams: &Spec, attrs: &Attrs, dtype: DType) -> Result<Vec<Spec>> {
    Ok(vec![Spec::new([stream_axes(streams)?, attrs.shape("shape")].concat(), dtype)])
}

/// The key and draw number in a stream tensor.
fn stream_of(tensor: &Tensor) -> [u64; 2] {
    let words = tensor.to_vec::<i64>();
    [words[0] as u64, words[1] as u64]
}

fn next_stream(call: &mut Call) -> Result<Vec<Tensor>> {
    let mut state = VariableCell::of(call.input(0))?.lock();
    let [key, draw] = stream_of(&state);
    Ok(vec![std::mem::replace(&mut *state, Tensor::new([key as i64, draw.wrapping_add(1) as i64]))])
}

fn decompose_next_stream(inputs: &[Tensor], _: &Attrs) -> Result<Vec<Tensor>> {
    let stream = read_through(&inputs[0]);
    assign_through(&inputs[0], &stream + Tensor::new([0i64, 1]))?;
    Ok(vec![stream])
}

fn infer_bits(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    infer_draws(inputs[0], attrs, DType::I64)
}

fn infer_floats(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    ensure!(attrs.dtype("dtype").is_float(), "it makes floats, not {}", attrs.dtype("dtype"));
    infer_draws(inputs[0], attrs, attrs.dtype("dtype"))
}

/// A tensor of the output's shape, with `N` elements made from each block of a stream's bits.
pub(crate) fn draws<T: Element, const N: usize>(
    call: &Call,
    convert: impl Fn([u32; 4]) -> [T; N] + Sync,
) -> Result<Tensor> {
    let words = call.input(0).to_vec::<i64>();
    Tensor::build(call.outputs[0].shape(), |out| {
        let each = (out.len() / (words.len() / 2).max(1)).max(1);
        for (out, stream) in out.chunks_exact_mut(each).zip(words.chunks_exact(2)) {
            random::fill(out, [stream[0] as u64, stream[1] as u64], &convert);
        }
    })
}

/// The output of a pure random op: its [`draws`], in the output's dtype.
pub(crate) fn generate<T: Element, const N: usize>(
    call: &Call,
    convert: impl Fn([u32; 4]) -> [T; N] + Sync,
) -> Result<Vec<Tensor>> {
    Ok(vec![draws(call, convert)?.in_dtype(call.outputs[0].dtype())?.into_owned()])
}

fn bits(call: &mut Call) -> Result<Vec<Tensor>> {
    generate(call, |block| random::words(block).map(|word| word as i64))
}

fn uniform(call: &mut Call) -> Result<Vec<Tensor>> {
    match precision(call.outputs[0].dtype()) {
        f64::MANTISSA_DIGITS => generate(call, random::uniform_f64),
        bits => generate(call, |block| random::uniform_f32(block, bits)),
    }
}

/// How many random bits a uniform float has.
fn precision(dtype: DType) -> u32 {
    match dtype {
        DType::F64 => f64::MANTISSA_DIGITS,
        DType::F16 => half::f16::MANTISSA_DIGITS,
        DType::BF16 => half::bf16::MANTISSA_DIGITS,
        DType::F32 => f32::MANTISSA_DIGITS,
        _ => unreachable!("inference checked for a float"),
    }
}

/// Random i64s of a shape for each of the `streams`.
pub(super) fn words(streams: &Tensor, shape: &[usize]) -> Tensor {
    run(&RANDOM_BITS, [streams.into()], attrs!(shape = shape))
}

/// Uniform f64s of a shape for each of the `streams`.
pub(super) fn uniform_f64s(streams: &Tensor, shape: &[usize]) -> Tensor {
    words(streams, shape).shifted_right(11).cast(DType::F64) * 0.5f64.powi(53)
}

/// Values in pairs along the last axis, as a draw of a `shape` for each of the `streams`. The last may be spare.
fn unpaired(pairs: &Tensor, streams: &Tensor, shape: &[usize]) -> Tensor {
    let leading = &streams.shape()[..streams.rank() - 1];
    pairs.flatten(-2..).narrow(-1, 0, shape.iter().product()).reshape([leading, shape].concat())
}

fn decompose_uniform(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (streams, shape, dtype) = (&inputs[0], attrs.shape("shape"), attrs.dtype("dtype"));
    if dtype == DType::F64 {
        return Ok(vec![uniform_f64s(streams, shape)]);
    }
    let (bits, words) = (precision(dtype), words(streams, &[shape.iter().product::<usize>().div_ceil(2), 1]));
    let tops = words.shifted_right(Tensor::new([32 - bits, 64 - bits].map(i64::from))).low_bits(bits);
    let values = tops.cast(DType::I32).cast(DType::F32) * 0.5f64.powi(bits as i32);
    Ok(vec![unpaired(&values, streams, shape).cast(dtype)])
}

fn decompose_normal(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (streams, shape, dtype) = (&inputs[0], attrs.shape("shape"), attrs.dtype("dtype"));
    let draws = uniform_f64s(streams, &[shape.iter().product::<usize>().div_ceil(2), 2]).split([1, 1], -1);
    let (radius, angle) = (((1.0 - &draws[0]).log() * -2.0).sqrt(), &draws[1] * std::f64::consts::TAU);
    let values = Tensor::concat(&[&radius * angle.cos(), &radius * angle.sin()], -1);
    Ok(vec![unpaired(&values, streams, shape).cast(dtype.widened()).cast(dtype)])
}

fn normal(call: &mut Call) -> Result<Vec<Tensor>> {
    match call.outputs[0].dtype() {
        DType::F64 => generate(call, random::normal),
        DType::F32 | DType::F16 | DType::BF16 => {
            generate(call, |block| random::normal(block).map(|value| value as f32))
        }
        _ => unreachable!("inference checked for a float"),
    }
}
