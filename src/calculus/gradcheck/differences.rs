//! Central differences along one direction, with steps chosen to suit the function.
//!
//! One ordinary step settles most comparisons. Failing that, a ladder of steps is tried: long ones suffer from
//! curvature and short ones from rounding, and how well neighbouring rungs agree shows which to believe, and how far.

use super::subject::{Subject, Weights};

/// Steps are relative to an element's magnitude, or to 1 if that is greater.
const USUAL_STEP: f64 = 1e-5;
const LONGEST_STEP: f64 = 0.07;
/// Not a round number, so that no rung fits the period of a function such as `round`.
const RUNG_RATIO: f64 = 4.3;
/// Agreement this close needs no further look. It leaves one error of 0.1% among a million elements visible.
const CLOSE: f64 = 1e-7;
/// How far beyond its estimated error a difference must lie from the tape.
const MARGIN: f64 = 20.0;
/// What rounding may leave of a derivative that is 0, in terms that are about 1.
const NEGLIGIBLE: f64 = 1e-12;

/// A derivative by one element that the tape has wrong.
pub(super) struct Finding {
    pub(super) element: usize,
    /// The one output element concerned, if there is only one.
    pub(super) output: Option<usize>,
    pub(super) tape: f64,
    pub(super) differences: f64,
}

pub(super) struct Differences<'a> {
    subject: &'a Subject<'a>,
    input: usize,
    point: Vec<f64>,
    direction: Weights,
    usual: Option<Probe>,
    /// From long to short. It is built when first needed.
    ladder: Option<Vec<Probe>>,
}

/// The outputs on both sides of the point.
struct Probe {
    step: f64,
    /// How far each element really moved, after rounding.
    moves: Weights,
    above: Vec<f64>,
    below: Vec<f64>,
}

/// Two values for the slope of a weighted sum of outputs.
struct Estimate {
    tape: f64,
    differences: f64,
    /// The size of the terms that make up `tape`.
    scale: f64,
    /// The error in `differences` from the rounding of the outputs alone.
    rounding: f64,
}

impl Estimate {
    fn residual(&self) -> f64 {
        self.differences - self.tape
    }

    fn is_close(&self) -> bool {
        self.residual().abs() + self.rounding < CLOSE * self.scale
    }
}

impl Probe {
    fn estimate(&self, seed: &Weights, gradient: &[f64]) -> Estimate {
        let per_step = |sum: f64| sum / (2.0 * self.step);
        let terms = self.moves.iter().map(|&(element, moved)| gradient[element] * moved);
        let changes = seed.iter().map(|&(at, weight)| weight * (self.above[at] - self.below[at]));
        let changed = self.changed(seed);
        let rounded = if changed.is_empty() { seed } else { &changed };
        let sizes = rounded.iter().map(|&(at, _)| self.above[at].abs().max(self.below[at].abs()));
        Estimate {
            tape: per_step(terms.clone().sum()),
            differences: per_step(changes.sum()),
            scale: per_step(terms.fold(0.0, f64::hypot)),
            rounding: per_step(f64::EPSILON * sizes.fold(0.0, f64::hypot)),
        }
    }

    fn changed(&self, seed: &Weights) -> Weights {
        seed.iter().copied().filter(|&(at, _)| self.above[at] != self.below[at]).collect()
    }
}

impl<'a> Differences<'a> {
    pub(super) fn new(subject: &'a Subject<'a>, input: usize, mut direction: Weights) -> Self {
        let point = subject.input(input).to_f64s();
        direction.retain(|&(element, _)| point[element].is_finite());
        direction.iter_mut().for_each(|(element, weight)| *weight *= point[*element].abs().max(1.0));
        let mut differences = Self { subject, input, point, direction, usual: None, ladder: None };
        differences.usual = differences.probe(&differences.direction, USUAL_STEP);
        differences
    }

    fn probe(&self, direction: &[(usize, f64)], step: f64) -> Option<Probe> {
        let [above, below] = [step, -step].map(|step| {
            let mut moved = self.point.clone();
            direction.iter().for_each(|&(element, weight)| moved[element] += step * weight);
            moved
        });
        let moves = direction.iter().map(|&(element, _)| (element, above[element] - below[element])).collect();
        let [above, below] = [above, below].map(|values| self.subject.values_with(self.input, values));
        Some(Probe { step, moves, above: above?, below: below? })
    }

    fn build_ladder(&self) -> Vec<Probe> {
        let magnitudes = self.direction.iter().map(|&(element, _)| self.point[element].abs());
        let shortest = 1e-14 * magnitudes.filter(|&size| size > 0.0).fold(1.0, f64::min).max(1e-40);
        let steps = std::iter::successors(Some(LONGEST_STEP), |step| Some(step / RUNG_RATIO));
        steps.take_while(|&step| step >= shortest).filter_map(|step| self.probe(&self.direction, step)).collect()
    }

    /// Compares the tape's `gradient` for the outputs weighted by `seed`.
    pub(super) fn disagreement(&mut self, seed: &Weights, gradient: &[f64], tolerance: f64) -> Option<Finding> {
        let usual = self.usual.as_ref().map(|probe| probe.estimate(seed, gradient));
        if self.direction.is_empty()
            || usual.is_some_and(|it| it.is_close() || it.scale == 0.0 && it.differences == 0.0)
        {
            return None;
        }
        if self.ladder.is_none() {
            self.ladder = Some(self.build_ladder());
        }
        let rungs = self.ladder.iter().flatten().map(|probe| (probe, probe.estimate(seed, gradient)));
        let rungs: Vec<_> = rungs.filter(|(_, estimate)| estimate.differences.is_finite()).collect();
        if rungs.iter().any(|(_, estimate)| estimate.is_close()) {
            return None;
        }
        let undefined = self.direction.iter().find(|&&(element, _)| !gradient[element].is_finite());
        let (probe, estimate, error) = match (most_reliable(rungs), undefined) {
            (Some(best), None) => best,
            (Some(_), Some(&weight)) if self.direction.len() > 1 => return self.at(weight, seed, gradient, tolerance),
            (best, _) => {
                let element = undefined.unwrap_or(&self.direction[0]).0;
                let differences =
                    best.map_or(f64::NAN, |(probe, it, _)| it.differences * 2.0 * probe.step / probe.moves[0].1);
                return Some(Finding { element, output: None, tape: gradient[element], differences });
            }
        };
        let is_single = self.direction.len() == 1;
        let is_zero = estimate.differences.abs() <= MARGIN * error;
        let slack = if is_single { tolerance } else { CLOSE } * estimate.scale + if is_zero { NEGLIGIBLE } else { 0.0 };
        if estimate.residual().abs() <= slack + MARGIN * error {
            return None;
        }
        if !is_single {
            return self.at(self.culprit(probe.step, seed, gradient), seed, gradient, tolerance);
        }
        let (element, moved) = probe.moves[0];
        let concerned = if seed.len() == 1 { seed.clone() } else { probe.changed(seed) };
        let (output, weight) = if let [(at, weight)] = concerned[..] { (Some(at), weight) } else { (None, 1.0) };
        let differences = estimate.differences * 2.0 * probe.step / moved / weight;
        Some(Finding { element, output, tape: gradient[element] / weight + 0.0, differences: differences + 0.0 })
    }

    /// The comparison for one element of the direction.
    fn at(&self, (element, _): (usize, f64), seed: &Weights, gradient: &[f64], tolerance: f64) -> Option<Finding> {
        Self::new(self.subject, self.input, vec![(element, 1.0)]).disagreement(seed, gradient, tolerance)
    }

    /// Halves the direction until one element is left, keeping the half that disagrees more.
    fn culprit(&self, step: f64, seed: &Weights, gradient: &[f64]) -> (usize, f64) {
        let mut suspects = &self.direction[..];
        let residual = |half| self.probe(half, step).map_or(0.0, |it| it.estimate(seed, gradient).residual().abs());
        while suspects.len() > 1 {
            let (first, second) = suspects.split_at(suspects.len() / 2);
            suspects = if residual(first) >= residual(second) { first } else { second };
        }
        suspects[0]
    }
}

/// The rung with the least estimated error, and that error.
fn most_reliable(mut rungs: Vec<(&Probe, Estimate)>) -> Option<(&Probe, Estimate, f64)> {
    // Steps too short to change anything agree with each other, but tell nothing about a slope that is not 0.
    let is_silent = |(_, it): &(&Probe, Estimate)| it.differences == 0.0 && it.tape != 0.0;
    if !rungs.iter().all(is_silent) {
        let telling = rungs.iter().rposition(|rung| !is_silent(rung) && rung.1.differences != 0.0);
        rungs.truncate(telling.filter(|_| rungs.iter().any(is_silent)).map_or(rungs.len(), |last| last + 2));
    }
    rungs.retain(|(probe, _)| probe.moves.iter().any(|&(_, moved)| moved != 0.0));
    let gap = |a: &Estimate, b: &Estimate| match (a.residual() - b.residual()).abs() {
        gap if gap.is_finite() => gap,
        _ => (a.differences - b.differences).abs(),
    };
    // The outputs' noise, as far as shorter steps have shown it, spoils longer ones in proportion.
    let (mut noise, mut best) = (0.0f64, None::<(usize, f64)>);
    for index in (0..rungs.len().saturating_sub(1)).rev() {
        let ((probe, estimate), (shorter, next)) = (&rungs[index], &rungs[index + 1]);
        let error = gap(estimate, next).max(estimate.rounding).max(noise / probe.step);
        noise = noise.max(gap(estimate, next) * shorter.step);
        best = best.filter(|&(_, least)| least < error).or(Some((index, error)));
    }
    let (index, error) = best?;
    let (probe, estimate) = rungs.swap_remove(index);
    Some((probe, estimate, error))
}
