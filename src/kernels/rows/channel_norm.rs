//! Group and batch normalisation: groups of channels by their own statistics, then a weight for each channel.
//!
//! Batch normalisation is the case of one sample, and one channel in each group.

use std::iter::zip;
use std::ops::Range;

use super::moments::{AffineMap, Moments, origin, terms, unit};
use super::{GRAIN, sums};
use crate::kernels::blocks::{block, for_each_block};
use crate::kernels::math::Real;
use crate::kernels::pool::Scratch;
use crate::kernels::simd::vectorized;
use crate::kernels::stored::{Stored, Target};
use crate::kernels::threads::{parallel_chunks, parallel_ranges, piece, piece_count};

/// How many channels-last pixels are summed in registers at a time.
const PIXELS_PER_RUN: usize = 32;

/// `x` is laid out as `[samples, outer, channels, inner]`, and is not empty. Channels-last data has an `inner` of 1.
pub(crate) struct ChannelNorm<'a, T> {
    pub x: Stored<'a, T>,
    pub samples: usize,
    pub outer: usize,
    pub inner: usize,
    /// One for each channel.
    pub weight: &'a [T],
    pub channels_per_group: usize,
    pub eps: f64,
    /// What each group has already been divided by, if anything.
    pub units: Option<&'a [f64]>,
}

impl<T: Real> ChannelNorm<'_, T> {
    /// Writes the output, and returns each group's mean and biased variance.
    pub(crate) fn forward(&self, bias: &[T], out: Target<T>) -> Vec<[f64; 2]> {
        let origins = self.origins();
        let moments = self.moments(&origins, &self.channel_sums::<2>(&origins, self.x));
        if let Some((x, units)) = self.rescaled(&moments) {
            let moments = ChannelNorm { x: Stored::Wide(&x), units: Some(&units), ..*self }.forward(bias, out);
            return zip(moments, units).map(|([mean, variance], unit)| [mean * unit, variance * unit * unit]).collect();
        }
        let line = |slot: usize| {
            let channel = slot % self.weight.len();
            moments[slot / self.channels_per_group].affine(self.weight[channel].as_f64(), bias[channel].as_f64())
        };
        self.apply::<false>(&|slot| (line(slot), T::zero()), self.x, out);
        moments.iter().map(|moments| [moments.mean(), moments.variance]).collect()
    }

    /// Writes the gradients of x, the weight and the bias.
    pub(crate) fn backward(&self, g: Stored<T>, dx: Target<T>, dweight: &mut [T], dbias: &mut [T]) {
        let (channels, origins) = (self.weight.len(), self.origins());
        let sums = self.channel_sums::<4>(&origins, g);
        let moments = self.moments(&origins, &sums);
        if let Some((x, units)) = self.rescaled(&moments) {
            let (rescaled, mut wide) = (ChannelNorm { x: Stored::Wide(&x), units: Some(&units), ..*self }, x.clone());
            rescaled.backward(g, wide[..].as_mut().into(), dweight, dbias);
            wide.iter_mut().enumerate().for_each(|(at, dx)| *dx = T::of(dx.as_f64() / units[self.group_of(at)]));
            // SAFETY: no other thread is at work.
            return unsafe { dx.write(0, &wide) };
        }
        let weight = |slot: usize| self.weight[slot % channels].as_f64();

        let (mut h_sums, mut totals) = (vec![[0.0; 2]; moments.len()], vec![[0.0; 2]; channels]);
        for (slot, &[_, _, g, products]) in sums.iter().enumerate() {
            let group = slot / self.channels_per_group;
            add(&mut h_sums[group], [g * weight(slot), products * weight(slot)]);
            add(&mut totals[slot % channels], [moments[group].correlation([g, products]), g]);
        }
        for (total, (dweight, dbias)) in zip(totals, zip(dweight, dbias)) {
            [*dweight, *dbias] = total.map(T::of);
        }
        let coefficients = |slot: usize| {
            let group = slot / self.channels_per_group;
            (moments[group].correction(h_sums[group]), T::of(moments[group].scale * weight(slot)))
        };
        self.apply::<true>(&coefficients, g, dx);
    }

    /// If any group is out of range: x with each group in a unit of its own, and the units.
    fn rescaled(&self, moments: &[Moments]) -> Option<(Vec<T>, Vec<f64>)> {
        if self.units.is_some() || moments.iter().all(Moments::is_in_range::<T>) {
            return None;
        }
        let mut largest = vec![0f64; moments.len()];
        let values = || (0..self.x.len()).map(|at| (self.group_of(at), self.x.get(at).as_f64()));
        for (group, x) in values() {
            largest[group] = largest[group].max(x.abs());
        }
        let unit_of = |(moments, largest): (&Moments, f64)| match moments.is_in_range::<T>() {
            true => 1.0,
            false => unit(largest, self.eps),
        };
        let units: Vec<_> = zip(moments, largest).map(unit_of).collect();
        Some((values().map(|(group, x)| T::of(x / units[group])).collect(), units))
    }

    fn group_of(&self, at: usize) -> usize {
        let (sample, channel) = (at / (self.x.len() / self.samples), at / self.inner % self.weight.len());
        (sample * self.weight.len() + channel) / self.channels_per_group
    }

    /// One for each slot, which is a channel of a sample. Those of a group are the same.
    fn origins(&self) -> Vec<f64> {
        let (channels, sample_len) = (self.weight.len(), self.x.len() / self.samples);
        let first_of_group = |slot: usize| {
            slot / channels * sample_len
                + slot % channels / self.channels_per_group * self.channels_per_group * self.inner
        };
        (0..self.samples * channels).map(|slot| origin(self.x.get(first_of_group(slot)))).collect()
    }

    fn moments<const K: usize>(&self, origins: &[f64], sums: &[[f64; K]]) -> Vec<Moments> {
        let count = self.outer * self.channels_per_group * self.inner;
        let groups = zip(origins.iter().step_by(self.channels_per_group), sums.chunks(self.channels_per_group));
        let total = |sums: &[[f64; K]]| [0, 1].map(|k| sums.iter().map(|sums| sums[k]).sum());
        let eps = |group: usize| self.units.map_or(self.eps, |units| self.eps / units[group] / units[group]);
        groups
            .enumerate()
            .map(|(group, (&origin, sums))| Moments::new(origin, total(sums), count, eps(group)))
            .collect()
    }

    /// The sums of the first `K` terms for each slot.
    fn channel_sums<const K: usize>(&self, origins: &[f64], g: Stored<T>) -> Vec<[f64; K]> {
        let (channels, row_len) = (self.weight.len(), self.weight.len() * self.inner);
        // Many samples are work enough to share out. A few are cut into pieces.
        let pieces = piece_count(self.samples * self.outer, GRAIN.div_ceil(row_len)).div_ceil(self.samples);
        let mut partial = Scratch::<f64>::new(self.samples * pieces * K * channels);
        let min_pieces = GRAIN.div_ceil(self.outer / pieces * row_len);
        parallel_chunks(&mut partial, K * channels, min_pieces, |first, partial| {
            for (index, partial) in zip(first.., partial.chunks_mut(K * channels)) {
                let (sample, rows) = (index / pieces, piece(self.outer, pieces, index % pieces));
                let at = (sample * self.outer + rows.start) * row_len..(sample * self.outer + rows.end) * row_len;
                let origins = &origins[sample * channels..][..channels];
                vectorized(
                    #[inline(always)]
                    || self.sum_rows::<K>(g, at, origins, partial),
                );
            }
        });
        let mut totals = vec![[0.0; K]; origins.len()];
        for (index, partial) in partial.chunks(K * channels).enumerate() {
            for (channel, total) in totals[index / pieces * channels..][..channels].iter_mut().enumerate() {
                add(total, std::array::from_fn(|k| partial[k * channels + channel]));
            }
        }
        totals
    }

    /// Fills `totals`, which is `[K, channels]`.
    #[inline(always)]
    fn sum_rows<const K: usize>(&self, g: Stored<T>, range: Range<usize>, origins: &[f64], totals: &mut [f64]) {
        let (channels, inner) = (origins.len(), self.inner);
        let run = if inner > 1 { inner } else { PIXELS_PER_RUN * channels };
        let [mut x_spare, mut g_spare] = [self.spare(run), self.spare(run)];
        totals.fill(0.0);
        for (channel, start) in zip((0..channels).cycle(), range.clone().step_by(run)) {
            let at = start..range.end.min(start + run);
            let x = self.x.read(at.clone(), &mut x_spare);
            let g = if K > 2 { g.read(at, &mut g_spare) } else { x };
            if inner > 1 {
                let origin = origins[channel];
                let sums = sums(
                    [x, g],
                    #[inline(always)]
                    |[x, g]| terms::<T, K>(x, origin, g),
                );
                zip(totals.chunks_mut(channels), sums).for_each(|(totals, sum)| totals[channel] += sum);
                continue;
            }
            for_each_block!(channels, |start, N| {
                let (origins, mut sums) = (block::<f64, N>(origins, start), [[0.0; N]; K]);
                for (x, g) in zip(x.chunks(channels), g.chunks(channels)) {
                    let (x, g) = (block::<T, N>(x, start), block::<T, N>(g, start));
                    for lane in 0..N {
                        for (sums, term) in zip(&mut sums, terms::<T, K>(x[lane], origins[lane], g[lane])) {
                            sums[lane] += term;
                        }
                    }
                }
                for (totals, sums) in zip(totals.chunks_mut(channels), sums) {
                    add(&mut totals[start..start + N].as_chunks_mut().0[0], sums);
                }
            });
        }
    }

    /// Room for a run of widened half floats.
    fn spare(&self, run: usize) -> Scratch<T> {
        Scratch::new(run.min(self.x.len()))
    }

    /// Writes each slot's line at x, plus its gain times g if `WITH_G`.
    fn apply<const WITH_G: bool>(
        &self,
        coefficients: &dyn Fn(usize) -> (AffineMap<T>, T),
        g: Stored<T>,
        out: Target<T>,
    ) {
        let (channels, inner) = (self.weight.len(), self.inner);
        let (lines, gains): (Vec<_>, Vec<_>) = (0..self.samples * channels).map(coefficients).unzip();
        let column = |field: fn(&AffineMap<T>) -> T| lines.iter().map(field).collect::<Vec<T>>();
        let (centres, slopes, intercepts) = (column(|it| it.centre), column(|it| it.slope), column(|it| it.intercept));

        // A run is all channels of a pixel, or all pixels of a channel.
        let (run, runs_per_row) = if inner == 1 { (channels, 1) } else { (inner, channels) };
        parallel_ranges(self.x.len() / run, GRAIN.div_ceil(run), &|runs| {
            let [mut x_spare, mut g_spare, mut out_spare] = [(); 3].map(|()| self.spare(run));
            vectorized(
                #[inline(always)]
                || {
                    for index in runs {
                        let at = index * run..(index + 1) * run;
                        let x = self.x.read(at.clone(), &mut x_spare);
                        let g = if WITH_G { g.read(at.clone(), &mut g_spare) } else { x };
                        let slot = index / (self.outer * runs_per_row) * channels;
                        // SAFETY: each thread has its own runs.
                        unsafe {
                            out.fill(
                                at,
                                &mut out_spare,
                                #[inline(always)]
                                |out| {
                                    if inner == 1 {
                                        for_each_block!(run, |start, N| {
                                            let at = |all| block::<T, N>(all, slot + start);
                                            let (centres, slopes, intercepts, gains) =
                                                (at(&centres), at(&slopes), at(&intercepts), at(&gains));
                                            let (x, g, mut values) =
                                                (block::<T, N>(x, start), block::<T, N>(g, start), [T::zero(); N]);
                                            for c in 0..N {
                                                let line = AffineMap {
                                                    centre: centres[c],
                                                    slope: slopes[c],
                                                    intercept: intercepts[c],
                                                };
                                                values[c] = value::<T, WITH_G>(line, gains[c], x[c], g[c]);
                                            }
                                            out[start..start + N].copy_from_slice(&values);
                                        });
                                    } else {
                                        let (line, gain) =
                                            (lines[slot + index % channels], gains[slot + index % channels]);
                                        for (out, (&x, &g)) in zip(out, zip(x, g)) {
                                            *out = value::<T, WITH_G>(line, gain, x, g);
                                        }
                                    }
                                },
                            )
                        };
                    }
                },
            );
        });
    }
}

#[inline(always)]
fn value<T: Real, const WITH_G: bool>(line: AffineMap<T>, gain: T, x: T, g: T) -> T {
    if WITH_G { line.at(x) + gain * g } else { line.at(x) }
}

#[inline(always)]
fn add<const K: usize>(totals: &mut [f64; K], terms: [f64; K]) {
    zip(totals, terms).for_each(|(total, term)| *total += term);
}
