//! Rounding to a half float at random, so that changes smaller than its precision still count on average.

use half::{bf16, f16};

use super::rng::words;
use crate::eager::facts::AxisMap;
use crate::eager::{AttrType, Attrs, Call, Op, define_ops};
use crate::error::{Result, ensure};
use crate::kernels::random;
use crate::kernels::simd::vectorized;
use crate::kernels::threads::parallel_chunks;
use crate::tensor::{DType, Spec, Tensor};

/// The fewest elements worth handing to a thread.
const GRAIN: usize = 8 << 10;
/// An element's noise is a whole number below this.
const NOISE: f32 = 65536.0;

define_ops!(
    /// Inputs: f32 values, and the key and the draw of a random stream, as i64 scalars. Each value goes to one of the two
    /// half floats around it, and to the nearer more often, so that its mean is the value.
    pub(crate) static ROUND_RANDOMLY: Op = Op::new("RoundRandomly", 3..=3, infer, kernel)
        .with_attrs(&[("dtype", AttrType::DType)])
        .with_axes(AxisMap::Indivisible)
        .with_decomposition(decompose);
);

#[cfg(feature = "train")]
impl Tensor {
    /// These f32s as half floats. The same `label` and `draw` make the same choices.
    #[track_caller]
    pub(crate) fn rounded_randomly(&self, dtype: DType, label: &str, draw: &Tensor) -> Tensor {
        let key = Tensor::new(i64::from(crc32c::crc32c(label.as_bytes())));
        crate::eager::run(&ROUND_RANDOMLY, [self.into(), key.into(), draw.into()], Attrs::new().with("dtype", dtype))
    }
}

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let dtype = attrs.dtype("dtype");
    ensure!(inputs[0].dtype() == DType::F32 && dtype.is_half(), "it rounds f32 to a half float");
    ensure!(inputs[1..].iter().all(|&spec| *spec == Spec::scalar(DType::I64)), "the key and the draw must be i64[]");
    Ok(vec![inputs[0].with_dtype(dtype)])
}

fn kernel(call: &mut Call) -> Result<Vec<Tensor>> {
    let (values, mut out) = (call.input(0).row_major()?, Tensor::allocate(&call.outputs[0])?);
    let (values, is_bf16) = (values.values::<f32>(), out.dtype() == DType::BF16);
    let bits: &mut [u16] = match is_bf16 {
        true => bytemuck::cast_slice_mut(out.values_mut::<bf16>()),
        false => bytemuck::cast_slice_mut(out.values_mut::<f16>()),
    };
    let stream = [1, 2].map(|at| call.input(at).values::<i64>()[0] as u64);
    random::fill::<u16, 8>(bits, stream, |block| std::array::from_fn(|at| (block[at / 2] >> (at % 2 * 16)) as u16));
    parallel_chunks(bits, 1, GRAIN, |first, bits| {
        let pairs = bits.iter_mut().zip(&values[first..]);
        match is_bf16 {
            true => vectorized(
                #[inline(always)]
                || pairs.for_each(|(bits, &x)| *bits = to_bf16(x, *bits).to_bits()),
            ),
            false => pairs.for_each(|(bits, &x)| *bits = to_f16(x, *bits).to_bits()),
        }
    });
    Ok(vec![out])
}

/// The noise carries into the bits that are kept. Past the largest half float, there is only the nearest.
#[inline(always)]
fn to_bf16(x: f32, noise: u16) -> bf16 {
    let rounded = bf16::from_bits((x.to_bits().wrapping_add(noise.into()) >> 16) as u16);
    if x.abs() < bf16::MAX.to_f32() { rounded } else { bf16::from_f32(x) }
}

fn to_f16(x: f32, noise: u16) -> f16 {
    let power_of_two = f32::from_bits(x.to_bits() & f32::INFINITY.to_bits());
    let gap = power_of_two.max(f16::MIN_POSITIVE.to_f32()) * f16::EPSILON.to_f32();
    let above = ((x.abs() / gap).floor() + 1.0) * gap;
    let size = if above - x.abs() <= f32::from(noise) / NOISE * gap { above } else { above - gap };
    f16::from_f32(if x.abs() < f16::MAX.to_f32() { size.copysign(x) } else { x })
}

fn decompose(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, dtype) = (&inputs[0], attrs.dtype("dtype"));
    let words = words(&Tensor::stack(&inputs[1..], 0), &[x.numel().div_ceil(4), 1]);
    let noise = words.shifted_right(Tensor::new([0i64, 16, 32, 48])).low_bits(16).flatten(..).narrow(0, 0, x.numel());
    let noise = noise.reshape(x.shape()).cast(DType::I32).cast(DType::F32) / NOISE;

    let [epsilon, least, largest] = match dtype == DType::BF16 {
        true => [bf16::EPSILON, bf16::MIN_POSITIVE_SUBNORMAL, bf16::MAX].map(bf16::to_f32),
        false => [f16::EPSILON, f16::MIN_POSITIVE_SUBNORMAL, f16::MAX].map(f16::to_f32),
    };
    let (size, held) = (x.abs(), |value: Tensor| value.cast(dtype).cast(DType::F32));
    let nearest = held(size.clone());
    // This is over half the gap to either neighbour, and under one and a half.
    let step = (&nearest * (0.625 * epsilon)).maximum(least);
    let other = held(size.gt(&nearest).select(&nearest + &step, &nearest - step));
    let (below, above) = (nearest.minimum(&other), nearest.maximum(other));
    let chosen = (&above - &size).le(noise * (&above - &below)).select(above, below);
    let is_between = size.lt(largest).logical_and(size.ne(nearest));
    Ok(vec![is_between.select(chosen * x.sign(), x).cast(dtype)])
}
