//! Conversions between half floats and f32, in forms that the compiler vectorises.

use std::iter::zip;
use std::mem::MaybeUninit;

use super::loops::{Loop, vector_loop};
use super::math::Real;

/// How 16 bits encode a float.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Half {
    F16,
    BF16,
}

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = f32::INFINITY.to_bits();
/// The difference between the exponent biases of f32 and f16, in an f32's exponent field.
const F16_REBIAS: u32 = (127 - 15) << 23;
/// The distance between f16's subnormal numbers, which is also the last place of 0.5 as an f32.
const F16_STEP: f32 = 1.0 / (1 << 24) as f32;

impl Half {
    #[inline(always)]
    pub(crate) fn widen<T: Real>(self, bits: u16) -> T {
        let bits = u32::from(bits);
        T::of(f64::from(f32::from_bits(match self {
            Self::BF16 => bits << 16,
            Self::F16 => {
                let magnitude = bits & 0x7fff;
                let subnormal = (magnitude as i32 as f32 * F16_STEP).to_bits();
                let finite = if magnitude < 0x400 { subnormal } else { (magnitude << 13) + F16_REBIAS };
                bits << 16 & SIGN | if magnitude < 0x7c00 { finite } else { magnitude << 13 | INFINITY }
            }
        })))
    }

    /// The nearest half float to an f32, with ties to even.
    #[inline(always)]
    pub(crate) fn narrow<T: Real>(self, value: T) -> u16 {
        let value = value.as_f64() as f32;
        let (bits, magnitude) = (value.to_bits(), value.to_bits() & !SIGN);
        let rounded =
            |bits: u32, dropped: u32| bits.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
        (match self {
            Self::BF16 if magnitude > INFINITY => bits >> 16 | 0x40,
            Self::BF16 => rounded(bits, 16),
            Self::F16 => {
                let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
                let normal = rounded(magnitude.wrapping_sub(F16_REBIAS), 13).min(0x7c00);
                let number = if value.abs() < 1024.0 * F16_STEP { subnormal } else { normal };
                (bits & SIGN) >> 16 | if magnitude > INFINITY { 0x7e00 } else { number }
            }
        }) as u16
    }

    #[inline(always)]
    pub(crate) fn widen_all<T: Real>(self, from: &[u16], to: &mut [T]) {
        match self {
            Self::F16 => zip(to, from).for_each(|(to, &bits)| *to = Self::F16.widen(bits)),
            Self::BF16 => zip(to, from).for_each(|(to, &bits)| *to = Self::BF16.widen(bits)),
        }
    }

    #[inline(always)]
    pub(crate) fn narrow_all<T: Real>(self, from: &[T], to: &mut [u16]) {
        match self {
            Self::F16 => zip(to, from).for_each(|(to, &value)| *to = Self::F16.narrow(value)),
            Self::BF16 => zip(to, from).for_each(|(to, &value)| *to = Self::BF16.narrow(value)),
        }
    }

    /// The loop from these to f32.
    pub(crate) fn widening(self) -> Loop {
        match self {
            Self::F16 => vector_loop!(|x: u16| -> f32 { Half::F16.widen(x) }),
            Self::BF16 => vector_loop!(|x: u16| -> f32 { Half::BF16.widen(x) }),
        }
    }

    /// The loop from f32 to these.
    pub(crate) fn narrowing(self) -> Loop {
        match self {
            Self::F16 => vector_loop!(|x: f32| -> u16 { Half::F16.narrow(x) }),
            Self::BF16 => vector_loop!(|x: f32| -> u16 { Half::BF16.narrow(x) }),
        }
    }

    /// Runs a loop for f32 on half floats, through buffers that stay in the first-level cache.
    ///
    /// # Safety
    /// As for [`Loop`], but that each operand holds half floats or, where `is_half` says not, bytes.
    pub(crate) unsafe fn run(self, body: Loop, pointers: &[*mut u8], is_half: [bool; 4], len: usize) {
        const RUN: usize = 1024;
        #[repr(align(64))]
        struct Buffer([MaybeUninit<f32>; RUN]);
        let mut buffers = [const { Buffer([MaybeUninit::uninit(); RUN]) }; 4];
        let buffers = buffers.each_mut().map(|buffer| buffer.0.as_mut_ptr().cast::<u8>());
        for start in (0..len).step_by(RUN) {
            let (count, mut wide) = (RUN.min(len - start), buffers);
            // SAFETY: `count` elements remain in each operand, and fit a buffer, which is written before it is read.
            unsafe {
                for (index, &pointer) in pointers.iter().enumerate() {
                    if !is_half[index] {
                        wide[index] = pointer.add(start);
                    } else if index > 0 {
                        self.widening()(&[wide[index], pointer.add(2 * start)], count);
                    }
                }
                body(&wide[..pointers.len()], count);
                if is_half[0] {
                    self.narrowing()(&[pointers[0].add(2 * start), wide[0]], count);
                }
            }
        }
    }
}

/// An f32 next to `value`, whose last bit is set unless it is exact. Rounding that to a half float is as good as
/// rounding `value` itself.
pub(crate) fn rounded_to_odd(value: f64) -> f32 {
    let near = value as f32;
    if f64::from(near) == value || !near.is_finite() || near.to_bits() & 1 == 1 {
        near
    } else if f64::from(near) < value {
        near.next_up()
    } else {
        near.next_down()
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn conversions_equal_the_half_crates_at_and_between_all_half_floats() {
        let is_same = |got: f32, want: f32| got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan();
        type Reference = (Half, fn(u16) -> f32, fn(f32) -> f32);
        let references: [Reference; 2] = [
            (Half::F16, |bits| f16::from_bits(bits).to_f32(), |x| f16::from_f32(x).to_f32()),
            (Half::BF16, |bits| bf16::from_bits(bits).to_f32(), |x| bf16::from_f32(x).to_f32()),
        ];
        for (half, widen, round) in references {
            for bits in 0..=u16::MAX {
                let (value, next) = (widen(bits), widen(bits.wrapping_add(1)));
                assert!(is_same(half.widen(bits), value), "{half:?} {bits:x}");
                let middle = value / 2.0 + next / 2.0;
                let anywhere = f32::from_bits(u32::from(bits) * 0x1_0001);
                for x in [value, middle.next_down(), middle, middle.next_up(), anywhere, 65519.996, 65520.0] {
                    assert!(is_same(widen(half.narrow(x)), round(x)), "{half:?} {x:e}");
                }
            }
        }
    }

    #[test]
    fn an_f64_just_past_a_tie_is_rounded_once() {
        let tie = 1.0 + 1.0 / 256.0;
        assert_eq!(bf16::from_f32(rounded_to_odd(tie + 1e-12)).to_f64(), 1.0 + 1.0 / 128.0);
        assert_eq!(bf16::from_f32(rounded_to_odd(-tie)).to_f64(), -1.0);
        assert_eq!(bf16::from_f32(rounded_to_odd(tie - 1e-12)).to_f64(), 1.0);
    }
}
