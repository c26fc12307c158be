//! Linear maps along one axis in which each output is a weighted sum of neighbouring inputs.
//!
//! Average pooling and every kind of interpolation are such a map along each axis in turn.

use std::iter::zip;
use std::ops::Range;

use super::{GRAIN, Window};
use crate::kernels::blocks::{block, for_each_block};
use crate::kernels::math::Real;
use crate::kernels::simd::vectorized;
use crate::kernels::threads::parallel_chunks;

/// The inputs of one output. Neither end of the range moves back from one output to the next.
pub(crate) struct Span {
    pub inputs: Range<usize>,
    /// The last weight serves for any further inputs.
    weights: [f64; 4],
}

impl Span {
    fn uniform(inputs: Range<usize>, divisor: usize) -> Self {
        Self { inputs, weights: [1.0 / divisor as f64; 4] }
    }

    /// Weights for the inputs from `first` on. Those beyond either end of the axis go to the element at that end.
    fn clamped(first: isize, weights: &[f64], len: usize) -> Self {
        let index = |tap: usize| first.saturating_add_unsigned(tap).clamp(0, len as isize - 1) as usize;
        let mut span = Self { inputs: index(0)..index(weights.len() - 1) + 1, weights: [0.0; 4] };
        for (tap, weight) in weights.iter().enumerate() {
            span.weights[index(tap) - index(0)] += weight;
        }
        span
    }

    #[inline(always)]
    pub(crate) fn weight(&self, input: usize) -> f64 {
        self.weights[(input - self.inputs.start).min(3)]
    }
}

/// What the sum under a window is divided by.
#[derive(Clone, Copy)]
pub(crate) enum Divisor {
    Elements,
    ElementsAndPadding,
    Fixed(usize),
}

/// The spans of an average under a sliding window.
pub(crate) fn averages(window: Window, len: usize, places: usize, divisor: Divisor) -> Vec<Span> {
    let span = |place| {
        let inputs = window.inputs(place, len);
        let divisor = match divisor {
            Divisor::Elements => inputs.len(),
            Divisor::ElementsAndPadding => window.size.min(len + 2 * window.padding - place * window.stride),
            Divisor::Fixed(divisor) => divisor,
        };
        Span::uniform(inputs, divisor)
    };
    (0..places).map(span).collect()
}

#[derive(Clone, Copy)]
pub(crate) enum Filter {
    /// The input under the output's left edge.
    Nearest,
    /// The input under the output's centre.
    NearestExact,
    /// The mean of the inputs that the output overlaps.
    Area,
    Linear {
        align_corners: bool,
    },
    Cubic {
        align_corners: bool,
    },
}

/// The spans that stretch `from` elements to `to`. Neither is zero.
pub(crate) fn interpolations(filter: Filter, from: usize, to: usize) -> Vec<Span> {
    let nearest = |index: usize, offset: f64| {
        // PyTorch's rounding to f32 decides a position on a boundary. On a long axis it would miss by whole elements.
        let rounded = |value: f64| if from.max(to) < 1 << 20 { f64::from(value as f32) } else { value };
        let index = (rounded((index as f64 + offset) * rounded(from as f64 / to as f64)) as usize).min(from - 1);
        Span::uniform(index..index + 1, 1)
    };
    let position = |index: usize, align_corners| match align_corners {
        true => index as f64 * ((from - 1) as f64 / (to - 1).max(1) as f64),
        false => (index as f64 + 0.5) * (from as f64 / to as f64) - 0.5,
    };
    let span = |index: usize| match filter {
        _ if from == to => Span::uniform(index..index + 1, 1),
        Filter::Nearest => nearest(index, 0.0),
        Filter::NearestExact => nearest(index, 0.5),
        Filter::Area => {
            let inputs = index * from / to..((index + 1) * from).div_ceil(to);
            Span::uniform(inputs.clone(), inputs.len())
        }
        Filter::Linear { align_corners } => {
            let position = position(index, align_corners);
            let t = position - position.floor();
            Span::clamped(position.floor() as isize, &[1.0 - t, t], from)
        }
        Filter::Cubic { align_corners } => {
            let position = position(index, align_corners);
            let t = position - position.floor();
            Span::clamped(position.floor() as isize - 1, &[1.0 + t, t, 1.0 - t, 2.0 - t].map(cubic), from)
        }
    };
    (0..to).map(span).collect()
}

/// Keys' cubic convolution kernel at a distance of at most 2, with the sharpness that PyTorch and OpenCV use.
fn cubic(distance: f64) -> f64 {
    const A: f64 = -0.75;
    let d = distance;
    if d <= 1.0 { ((A + 2.0) * d - (A + 3.0)) * d * d + 1.0 } else { A * (d - 1.0) * (d - 2.0) * (d - 2.0) }
}

/// Maps `x`, laid out as `[outer, len, inner]`, to `[outer, spans.len(), inner]`.
pub(crate) fn forward<T: Real>(x: &[T], len: usize, inner: usize, spans: &[Span], out: &mut [T]) {
    let sources: Vec<_> = spans.iter().map(|span| span.inputs.clone()).collect();
    combine(
        x,
        len,
        inner,
        &sources,
        #[inline(always)]
        |output, input| spans[output].weight(input),
        out,
    );
}

/// For each of `len` inputs, the outputs whose spans hold it.
pub(crate) fn readers(spans: &[Span], len: usize) -> Vec<Range<usize>> {
    let of = |input| {
        spans.partition_point(|span| span.inputs.end <= input)..spans.partition_point(|span| span.inputs.start <= input)
    };
    (0..len).map(of).collect()
}

/// The transpose of [`forward`]: from `[outer, spans.len(), inner]` to `[outer, len, inner]`.
pub(crate) fn backward<T: Real>(g: &[T], len: usize, inner: usize, spans: &[Span], out: &mut [T]) {
    let sources = readers(spans, len);
    combine(
        g,
        spans.len(),
        inner,
        &sources,
        #[inline(always)]
        |input, output| spans[output].weight(input),
        out,
    );
}

/// Sums in f64, since a range may be as long as the axis.
fn combine<T: Real>(
    x: &[T],
    len: usize,
    inner: usize,
    sources: &[Range<usize>],
    weight: impl Fn(usize, usize) -> f64 + Sync,
    out: &mut [T],
) {
    parallel_chunks(out, inner, GRAIN.div_ceil(inner * len.div_ceil(sources.len())), |first, out| {
        let (mut base, mut index) = (first / sources.len() * len, first % sources.len());
        vectorized(
            #[inline(always)]
            || {
                for out in out.chunks_mut(inner) {
                    for_each_block!(inner, |start, N| {
                        let mut totals = [0.0; N];
                        for source in sources[index].clone() {
                            let (x, weight) =
                                (block::<T, N>(x, (base + source) * inner + start), weight(index, source));
                            // A neighbour with no weight must not pass on its infinity or NaN.
                            if weight == 0.0 {
                                continue;
                            }
                            for lane in 0..N {
                                totals[lane] += weight * x[lane].as_f64();
                            }
                        }
                        for (out, total) in zip(&mut out[start..start + N], totals) {
                            *out = T::of(total);
                        }
                    });
                    (base, index) = if index + 1 == sources.len() { (base + len, 0) } else { (base, index + 1) };
                }
            },
        );
    });
}
