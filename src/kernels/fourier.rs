//! Fourier transforms of row-major arrays. rustfft transforms each line, and the rest is finding the lines.

use std::any::Any;
use std::f64::consts::PI;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use num_complex::Complex;
use rustfft::{Fft, FftDirection, FftNum, FftPlanner};

use super::math::Real;
use super::pool::Scratch;
use super::simd::vectorized;
use super::threads::{SharedMut, parallel_chunks, parallel_ranges, thread_count};

/// The fewest elements worth handing to a thread.
const GRAIN: usize = 4 << 10;
/// How many neighbouring lines are gathered at once, when their elements lie apart.
const BAND: usize = 8;
/// The latest plans are kept, up to so many and so long in all.
const MOST_PLANS: usize = 64;
const MOST_PLANNED_ELEMENTS: usize = 1 << 23;

/// `f32` or `f64`.
pub(crate) trait Part: Real + FftNum {}

impl<T: Real + FftNum> Part for T {}

struct Plan<T> {
    fft: Arc<dyn Fft<T>>,
    /// For a real signal of twice its length. See [`Self::untangle`].
    twists: OnceLock<Vec<Complex<T>>>,
}

impl<T: Part> Plan<T> {
    fn cached(len: usize, inverse: bool) -> Arc<Self> {
        /// Each with its length and whether it is inverse, the latest first.
        type Plans = Vec<(usize, bool, Arc<dyn Any + Send + Sync>)>;
        static PLANS: Mutex<Plans> = Mutex::new(Vec::new());
        let plans = || PLANS.lock().unwrap_or_else(PoisonError::into_inner);

        let mut known = plans();
        if let Some(at) = known.iter().position(|it| (it.0, it.1) == (len, inverse) && it.2.is::<Self>()) {
            known[..=at].rotate_right(1);
            return known[0].2.clone().downcast().expect("its type was checked");
        }
        drop(known);
        let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
        let plan = Arc::new(Self { fft: FftPlanner::new().plan_fft(len, direction), twists: OnceLock::new() });
        let mut known = plans();
        known.insert(0, (len, inverse, plan.clone()));
        // Two always stay, for a transform and its gradient.
        while known.len() > MOST_PLANS
            || known.len() > 2 && known.iter().map(|it| it.0).sum::<usize>() > MOST_PLANNED_ELEMENTS
        {
            known.pop();
        }
        plan
    }

    fn scratch(&self) -> Scratch<Complex<T>> {
        Scratch::new(self.fft.get_inplace_scratch_len())
    }

    /// Transforms the middle axis of `[outer, len, inner]`, and multiplies by `scale`. It reads `source` if there is
    /// one, and otherwise `out` itself.
    fn along(&self, source: Option<&[Complex<T>]>, out: &mut [Complex<T>], inner: usize, scale: T) {
        let len = self.fft.len();
        if inner == 1 {
            return parallel_chunks(out, len, GRAIN.div_ceil(len), |first, out| {
                let (mut scratch, run) = (self.scratch(), (GRAIN / 4).next_multiple_of(len));
                for (start, lines) in (first * len..).step_by(run).zip(out.chunks_mut(run)) {
                    source.inspect(|source| lines.copy_from_slice(&source[start..][..lines.len()]));
                    self.fft.process_with_scratch(lines, &mut scratch);
                    multiply(lines, scale);
                }
            });
        }
        let (bands, outer, out) = (inner.div_ceil(BAND), out.len() / (len * inner), SharedMut::new(out));
        parallel_ranges(outer * bands, GRAIN.div_ceil(len * BAND.min(inner)), &|range| {
            let (mut scratch, mut lines) = (self.scratch(), Scratch::new(len * BAND.min(inner)));
            for band in range {
                let column = band % bands * BAND;
                let (start, width) = (band / bands * len * inner + column, BAND.min(inner - column));
                let (lines, to) = (&mut lines[..len * width], out.as_ptr().wrapping_add(start));
                let from = source.map_or(to.cast_const(), |source| source[start..].as_ptr());
                // SAFETY: the band is `len` rows of `width` elements, `inner` apart, which no other band shares.
                unsafe {
                    transpose(from, inner, lines.as_mut_ptr(), len, [len, width]);
                    self.fft.process_with_scratch(lines, &mut scratch);
                    multiply(lines, scale);
                    transpose(lines.as_ptr(), len, to, inner, [width, len]);
                }
            }
        });
    }

    /// A real signal of even length is transformed as a complex one of half that, whose parts are its even and odd
    /// samples. This turns that transform into the real one, or back if the plan is inverse, and multiplies by `weight`.
    /// It leaves the first element alone.
    fn untangle(&self, line: &mut [Complex<T>], weight: T) {
        let twists = self.twists.get_or_init(|| {
            let sign = if self.fft.fft_direction() == FftDirection::Forward { -1.0 } else { 1.0 };
            let twist = |k: usize| (PI * k as f64 / line.len() as f64).sin_cos();
            (1..line.len().div_ceil(2))
                .map(twist)
                .map(|(sin, cos)| Complex::new(T::of(-sin), T::of(sign * cos)))
                .collect()
        });
        let (low, rest) = line[1..].split_at_mut(twists.len());
        let (middle, high) = rest.split_at_mut(rest.len() - twists.len());
        middle.iter_mut().for_each(|z| *z = z.conj() * weight);
        let half = weight * T::of(0.5);
        vectorized(
            #[inline(always)]
            || {
                for ((low, high), twist) in low.iter_mut().zip(high.iter_mut().rev()).zip(twists) {
                    let (a, b) = (*low * half, high.conj() * half);
                    let (even, odd) = (a + b, (a - b) * twist);
                    (*low, *high) = (even + odd, (even - odd).conj());
                }
            },
        );
    }
}

fn multiply<T: Part>(values: &mut [Complex<T>], scale: T) {
    if scale != T::one() {
        bytemuck::cast_slice_mut::<_, T>(values).iter_mut().for_each(|value| *value *= scale);
    }
}

/// Copies a matrix whose rows begin `from_step` apart to its transpose, whose rows begin `to_step` apart.
///
/// # Safety
/// Both must be valid, and may not overlap.
#[inline(never)]
unsafe fn transpose<T: Copy>(
    from: *const T,
    from_step: usize,
    to: *mut T,
    to_step: usize,
    [rows, columns]: [usize; 2],
) {
    const TILE: usize = 4;
    let [tiled_rows, tiled_columns] = [rows, columns].map(|size| size - size % TILE);
    // SAFETY: every position is within the matrix.
    unsafe {
        let tile = |i: usize, j: usize| {
            let block: [_; TILE] =
                std::array::from_fn(|k| from.add((i + k) * from_step + j).cast::<[T; TILE]>().read());
            (0..TILE).for_each(|k| to.add((j + k) * to_step + i).cast::<[T; TILE]>().write(block.map(|row| row[k])));
        };
        // The short side is the inner loop, so that each cache line is used up at once.
        if columns < rows {
            (0..tiled_rows).step_by(TILE).for_each(|i| (0..tiled_columns).step_by(TILE).for_each(|j| tile(i, j)));
        } else {
            (0..tiled_columns).step_by(TILE).for_each(|j| (0..tiled_rows).step_by(TILE).for_each(|i| tile(i, j)));
        }
        let one = |i: usize, j: usize| to.add(j * to_step + i).write(from.add(i * from_step + j).read());
        (tiled_columns..columns).for_each(|j| (0..tiled_rows).for_each(|i| one(i, j)));
        (tiled_rows..rows).for_each(|i| (0..columns).for_each(|j| one(i, j)));
    }
}

/// Transforms an array that is not empty along some axes, in rising order, and multiplies it by `scale`. It reads
/// `source` if there is one, and otherwise `out` itself.
pub(crate) fn transform<T: Part>(
    source: Option<&[Complex<T>]>,
    out: &mut [Complex<T>],
    (shape, axes): (&[usize], &[usize]),
    inverse: bool,
    scale: T,
) {
    let Some(&first_axis) = axes.first() else {
        return source.into_iter().for_each(|source| out.copy_from_slice(source));
    };
    let pass = |&axis: &usize| (Plan::cached(shape[axis], inverse), shape[axis + 1..].iter().product());
    let passes: Vec<_> = axes.iter().rev().map(pass).collect();
    // With enough of a batch, a thread takes each part through every pass while it is in its cache.
    let part = GRAIN.next_multiple_of(shape[first_axis..].iter().product());
    let part = if out.len() / part >= 2 * thread_count() { part } else { out.len() };
    parallel_chunks(out, part, 1, |first, out| {
        for (start, out) in (first * part..).step_by(part).zip(out.chunks_mut(part)) {
            let (mut source, mut scale) = (source.map(|source| &source[start..][..out.len()]), Some(scale));
            for (plan, inner) in &passes {
                plan.along(source.take(), out, *inner, scale.take().unwrap_or(T::one()));
            }
        }
    });
}

/// What multiplies the frequencies of a real signal.
#[derive(Clone, Copy)]
pub(crate) struct Weights<T> {
    /// For 0 and for half the length, which are their own mirror images.
    pub(crate) alone: T,
    pub(crate) paired: T,
}

/// The first `len / 2 + 1` frequencies of each row of `len` real numbers.
pub(crate) fn of_real_rows<T: Part>(rows: &[T], len: usize, weights: Weights<T>, out: &mut [Complex<T>]) {
    let (half, is_even) = (len / 2, len.is_multiple_of(2));
    let plan = Plan::cached(if is_even { half } else { len }, false);
    parallel_chunks(out, half + 1, GRAIN.div_ceil(len), |first, out| {
        let (mut scratch, mut whole) = (plan.scratch(), Scratch::new(if is_even { 0 } else { len }));
        for (row, out) in rows[first * len..].chunks_exact(len).zip(out.chunks_exact_mut(half + 1)) {
            if is_even {
                out[..half].copy_from_slice(bytemuck::cast_slice(row));
                plan.fft.process_with_scratch(&mut out[..half], &mut scratch);
                plan.untangle(&mut out[..half], weights.paired);
                let Complex { re: even, im: odd } = out[0];
                [out[0], out[half]] = [even + odd, even - odd].map(|sum| (sum * weights.alone).into());
            } else {
                whole.iter_mut().zip(row).for_each(|(z, &value)| *z = Complex::from(value));
                plan.fft.process_with_scratch(&mut whole, &mut scratch);
                out.iter_mut().zip(&*whole).for_each(|(out, z)| *out = z * weights.paired);
                out[0] = (whole[0].re * weights.alone).into();
            }
        }
    });
}

/// The transpose of [`of_real_rows`]: the real part of the sum of each row's weighted waves.
pub(crate) fn to_real_rows<T: Part>(rows: &[Complex<T>], len: usize, weights: Weights<T>, out: &mut [T]) {
    let (half, is_even) = (len / 2, len.is_multiple_of(2));
    let plan = Plan::cached(if is_even { half } else { len }, true);
    parallel_chunks(out, len, GRAIN.div_ceil(len), |first, out| {
        let (mut scratch, mut whole) = (plan.scratch(), Scratch::<Complex<T>>::new(if is_even { 0 } else { len }));
        for (row, out) in rows[first * (half + 1)..].chunks_exact(half + 1).zip(out.chunks_exact_mut(len)) {
            let [lowest, highest] = [row[0], row[half]].map(|z| z.re * weights.alone);
            if is_even {
                let pairs: &mut [Complex<T>] = bytemuck::cast_slice_mut(out);
                pairs.copy_from_slice(&row[..half]);
                plan.untangle(pairs, weights.paired);
                pairs[0] = Complex::new(lowest + highest, lowest - highest);
                plan.fft.process_with_scratch(pairs, &mut scratch);
            } else {
                whole.iter_mut().zip(row).for_each(|(whole, z)| *whole = z * weights.paired);
                whole[half + 1..].fill(Complex::default());
                whole[0] = lowest.into();
                plan.fft.process_with_scratch(&mut whole, &mut scratch);
                out.iter_mut().zip(&*whole).for_each(|(out, z)| *out = z.re);
            }
        }
    });
}
