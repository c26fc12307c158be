//! Every row at infinity, at zero and at the ends of each dtype's range: its values, gradients and tangents.
//!
//! The reference is the same call in f64, far inside that dtype's range, where differences have checked it. Where an
//! edge is no ordinary f64, two ordinary ones stand in for it, and what they agree on is the limit.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gradtape::prelude::*;

use crate::results::{floats, in_dtype, weights};
use crate::table::{Case, Round, for_each_case, is_whole_table};

mod accepted;

use accepted::ACCEPTED;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Edge {
    Infinite,
    Largest,
    /// Its square overflows.
    Large,
    /// The least normal number.
    Smallest,
    Subnormal,
    Zero,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    /// The first element of one input, with this sign.
    First(f64),
    /// The same, with a zero first in every other input.
    BesideZeros(f64),
    /// All of one input, scaled so that its largest magnitude is the edge.
    Throughout,
}

/// How a result may differ from its reference.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    /// NaN, where the reference is a number or an infinity.
    Nan,
    /// Another number.
    Differs,
    /// An error or a panic.
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Value,
    Gradient,
    Tangent,
}

/// A result that is not its reference, and the trial that gave it.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Finding {
    input: usize,
    dtype: DType,
    edge: Edge,
    place: Place,
    kind: Kind,
    outcome: Outcome,
    is_finite: bool,
}

impl Edge {
    fn value(self, dtype: DType) -> f64 {
        let [largest, smallest, epsilon] = match dtype {
            DType::F16 => [65504.0, 2f64.powi(-14), 2f64.powi(-10)],
            DType::F32 => [f32::MAX, f32::MIN_POSITIVE, f32::EPSILON].map(f64::from),
            _ => [f64::MAX, f64::MIN_POSITIVE, f64::EPSILON],
        };
        match self {
            Self::Infinite => f64::INFINITY,
            Self::Largest => largest,
            Self::Large => largest.powf(0.55),
            Self::Smallest => smallest,
            Self::Subnormal => smallest * epsilon,
            Self::Zero => 0.0,
        }
    }

    /// The f64s that stand in for it, unless it can stand for itself. They lie beyond the range of f32.
    fn stand_ins(self, dtype: DType) -> Option<[f64; 2]> {
        match (self, dtype) {
            (Self::Infinite, _) | (Self::Largest | Self::Large, DType::F64) => Some([1.3e50, 1.7e70]),
            (Self::Smallest | Self::Subnormal, DType::F64) => Some([1.3e-50, 1.7e-70]),
            (Self::Zero, _) => Some([1.3e-50, -1.7e-70]),
            _ => None,
        }
    }
}

/// What is tried in each input. Each finite edge meets each kind of place in some dtype.
const TRIALS: &[(DType, Edge, Place)] = {
    use {DType::*, Edge::*, Place::*};
    &[
        (F32, Infinite, First(1.0)),
        (F32, Infinite, First(-1.0)),
        (F64, Infinite, BesideZeros(1.0)),
        (F64, Infinite, BesideZeros(-1.0)),
        (F32, Zero, First(1.0)),
        (F64, Zero, Throughout),
        (F32, Largest, First(-1.0)),
        (F32, Largest, Throughout),
        (F32, Large, Throughout),
        (F32, Smallest, Throughout),
        (F32, Subnormal, First(1.0)),
        (F64, Largest, First(1.0)),
        (F64, Large, Throughout),
        (F64, Subnormal, First(1.0)),
        (F16, Largest, First(1.0)),
        (F16, Large, Throughout),
        (F16, Smallest, Throughout),
    ]
};

/// The inputs in f64, with `value` placed in one of them.
fn placed(inputs: &[Tensor], input: usize, place: Place, value: f64) -> Vec<Tensor> {
    let changed = |(index, x): (usize, &Tensor)| {
        if !x.dtype().is_float() || x.numel() == 0 {
            return x.clone();
        }
        let mut values = x.to_vec::<f64>();
        let largest = values.iter().fold(f64::MIN_POSITIVE, |largest, x| x.abs().max(largest));
        match (place, index == input) {
            (Place::First(sign) | Place::BesideZeros(sign), true) => values[0] = sign * value,
            (Place::BesideZeros(_), false) => values[0] = 0.0,
            (Place::Throughout, true) => values.iter_mut().for_each(|x| *x = *x / largest * value),
            _ => {}
        }
        Tensor::from_vec(values, x.shape()).unwrap()
    };
    inputs.iter().enumerate().map(changed).collect()
}

type Results = Vec<(Kind, Vec<f64>)>;

/// Each output, each gradient and each tangent, or `None` if any is refused.
fn evaluate(case: &Case, inputs: &[Tensor]) -> Option<Results> {
    let all = || {
        let (tape, forward, sources) = (GradientTape::new(), ForwardAccumulator::new(), floats(inputs));
        let directions: Vec<_> = (1..).zip(&sources).map(|(number, x)| weights(x) / number).collect();
        tape.watch(&sources);
        forward.watch(&sources, &directions);
        let values = (case.function)(inputs);
        let tangents = forward.jvp(OrZeros(&floats(&values))).unwrap();
        drop(forward);
        let seeded: Vec<_> = floats(&values).into_iter().map(|y| (weights(&y), y)).collect();
        let targets: Vec<_> = seeded.iter().map(|(g, y)| Seeded(y, g)).collect();
        let gradients = tape.gradient(targets, OrZeros(&sources)).unwrap();
        let kinds = [(Kind::Value, values), (Kind::Gradient, gradients), (Kind::Tangent, tangents)];
        let listed =
            |(kind, all): (_, Vec<Tensor>)| all.into_iter().map(move |it| (kind, it.cast(DType::F64).to_vec()));
        kinds.into_iter().flat_map(listed).collect()
    };
    catch_unwind(AssertUnwindSafe(all)).ok()
}

/// The range and the precision in which results are compared.
#[derive(Clone, Copy)]
struct Gauge {
    largest: f64,
    smallest: f64,
    tolerance: f64,
}

impl Gauge {
    fn of(dtype: DType) -> Self {
        let (range, tolerance) = if dtype == DType::F16 { (dtype, 1e-2) } else { (DType::F32, 1e-4) };
        Self { largest: Edge::Largest.value(range), smallest: Edge::Smallest.value(range), tolerance }
    }

    /// Whether two numbers agree, beside others as large as `scale`. Beyond the range, only the sign counts.
    fn agree(self, got: f64, want: f64, scale: f64) -> bool {
        let [got, want] = [got, want].map(|x| x.clamp(-self.largest, self.largest));
        (got - want).abs() <= self.tolerance * scale.max(want.abs()) + self.smallest
    }
}

/// How the results of one trial differ from the reference, each with an example.
fn findings(case: &Case, input: usize, (dtype, edge, place): (DType, Edge, Place)) -> Vec<(Finding, String)> {
    let rounded = in_dtype(&in_dtype(&case.inputs, dtype), DType::F64);
    let inputs = in_dtype(&placed(&rounded, input, place, edge.value(dtype)), dtype);
    let references = match edge.stand_ins(dtype) {
        Some(values) => values.map(|value| evaluate(case, &placed(&rounded, input, place, value))).to_vec(),
        None => vec![evaluate(case, &in_dtype(&inputs, DType::F64))],
    };
    // What is refused near the edge too is outside the function's domain.
    let Some(references) = references.into_iter().collect::<Option<Vec<_>>>() else { return vec![] };
    let refusal = Finding { input, dtype, edge, place, kind: Kind::Value, outcome: Outcome::Refused, is_finite: false };
    let Some(results) = evaluate(case, &inputs) else { return vec![(refusal, String::new())] };

    let (gauge, mut found) = (Gauge::of(dtype), Vec::new());
    for ((kind, got), ((_, near), (_, want))) in
        results.iter().zip(references[0].iter().zip(&references[references.len() - 1]))
    {
        let scale = want.iter().map(|x| x.abs()).filter(|&x| x <= gauge.largest).fold(0.0, f64::max);
        // A NaN is accepted where the reference is one, outside the domain, or has no limit, as sin has none at ∞.
        for at in (0..got.len()).filter(|&at| gauge.agree(near[at], want[at], 0.0)) {
            // It is also accepted for a derivative beyond the range, which is a sum of terms that overflow.
            let overflows = *kind != Kind::Value && want[at].abs() > gauge.largest && !got[at].is_finite();
            if !overflows && !gauge.agree(got[at], want[at], scale) {
                let outcome = if got[at].is_nan() { Outcome::Nan } else { Outcome::Differs };
                found.push((
                    Finding { kind: *kind, outcome, is_finite: got[at].is_finite(), ..refusal },
                    format!("{:e} for {:e} at {at}", got[at], want[at]),
                ));
            }
        }
    }
    found.dedup_by_key(|it| it.0);
    found
}

#[test]
fn every_result_at_an_edge_is_the_limit_or_is_listed_with_its_reason() {
    let needed = RefCell::new(BTreeSet::new());
    for_each_case(&[Round::Small], |row, case, _| {
        let mut faults = String::new();
        for input in (0..case.inputs.len()).filter(|&input| case.inputs[input].dtype().is_float()) {
            for &trial in TRIALS {
                for (finding, example) in findings(case, input, trial) {
                    let reasons = ACCEPTED.iter().filter(|it| it.rows.contains(&row.name) && (it.covers)(&finding));
                    if reasons.clone().next().is_none() {
                        faults += &format!("\n  {finding:?}: {example}");
                    }
                    needed.borrow_mut().extend(reasons.map(|it| (row.name, it.reason)));
                }
            }
        }
        assert!(faults.is_empty(), "{faults}");
    });
    let mut idle: Vec<_> = ACCEPTED.iter().flat_map(|it| it.rows.iter().map(|&row| (row, it.reason))).collect();
    idle.retain(|excuse| is_whole_table() && !needed.borrow().contains(excuse));
    assert!(idle.is_empty(), "these excuses are no longer needed: {idle:#?}");
}
