//! Finds how a number follows from the open sizes, given its value in each of several traces.

use hashbrown::HashMap;

use super::axes::RUN;
use crate::tensor::{DType, Tensor};

/// Low enough that the arithmetic of a fit cannot overflow an i128.
const LARGEST: i64 = 1 << 56;

/// A whole number, in terms of the [`Measures`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Formula {
    Number(i64),
    Measure(usize),
    Of(Operator, Box<[Formula; 2]>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operator {
    Add,
    Mul,
    /// Of numbers that are not negative, rounded down.
    Div,
    Min,
    Max,
}

impl Formula {
    /// `None` if it overflows, or is not one for these measures.
    pub(super) fn at(&self, measures: &[i64]) -> Option<i64> {
        let (operator, [a, b]) = match self {
            Self::Number(number) => return Some(*number),
            Self::Measure(index) => return measures.get(*index).copied(),
            Self::Of(operator, operands) => (operator, [operands[0].at(measures)?, operands[1].at(measures)?]),
        };
        match operator {
            Operator::Add => a.checked_add(b),
            Operator::Mul => a.checked_mul(b),
            Operator::Div => (a >= 0 && b > 0).then(|| a / b),
            Operator::Min => Some(a.min(b)),
            Operator::Max => Some(a.max(b)),
        }
    }

    fn with(self, operator: Operator, other: Self) -> Self {
        match (operator, &other) {
            (Operator::Add, Self::Number(0)) | (Operator::Mul | Operator::Div, Self::Number(1)) => self,
            _ => Self::Of(operator, Box::new([self, other])),
        }
    }

    fn by(&self, operator: Operator, number: i128) -> Option<Self> {
        Some(self.clone().with(operator, Self::Number(number.try_into().ok()?)))
    }
}

/// An element of a constant.
#[derive(Clone, Debug)]
pub(crate) enum Number {
    Whole(Formula),
    /// `factor · base^exponent`.
    Power {
        factor: f64,
        base: Formula,
        exponent: f64,
    },
}

impl Number {
    pub(super) fn at(&self, measures: &[i64], dtype: DType) -> Option<Tensor> {
        Some(match self {
            Self::Whole(formula) => Tensor::scalar(formula.at(measures)?, dtype),
            Self::Power { factor, base, exponent } => {
                Tensor::scalar(factor * (base.at(measures)? as f64).powf(*exponent), dtype)
            }
        })
    }
}

/// Whether two floats of this dtype differ by no more than another order of operations would make them.
pub(super) fn is_rounding(a: f64, b: f64, dtype: DType) -> bool {
    let epsilon = match dtype {
        DType::F32 => f32::EPSILON.into(),
        DType::F16 => half::f16::EPSILON.into(),
        DType::BF16 => half::bf16::EPSILON.into(),
        _ => f64::EPSILON,
    };
    a.to_bits() == b.to_bits() || (a - b).abs() < 2.0 * epsilon * a.abs().min(b.abs())
}

/// The sizes that formulas are made of: first the open axes, and then each other size that an op has given so far.
/// Those are read off its results, so what a convolution or a slice does to a size never has to be guessed.
pub(crate) struct Measures {
    /// For each trace, the value of each.
    rows: Vec<Vec<i64>>,
    fitted: HashMap<Vec<i64>, Formula>,
}

/// The measures of a trace, and the value that a formula must have there.
type Point<'a> = (&'a [i64], i128);

impl Measures {
    pub(crate) fn new(samples: &[&[usize]]) -> Self {
        let rows = samples.iter().map(|sizes| sizes.iter().map(|&size| size as i64).collect()).collect();
        Self { rows, fitted: HashMap::new() }
    }

    pub(crate) fn count(&self) -> usize {
        self.rows[0].len()
    }

    /// Which measure has these values.
    pub(crate) fn find(&self, values: &[i64]) -> Option<usize> {
        (0..self.count()).find(|&index| self.rows.iter().map(|row| &row[index]).eq(values))
    }

    /// Adds a size if it varies in a new way, and says whether it does.
    pub(crate) fn add(&mut self, values: &[i64]) -> bool {
        let is_new = varies(values) && self.find(values).is_none();
        if is_new {
            self.rows.iter_mut().zip(values).for_each(|(row, &value)| row.push(value));
        }
        is_new
    }

    /// Forgets all but the first few, at the end of a body.
    pub(crate) fn truncate(&mut self, count: usize) {
        if count < self.count() {
            self.rows.iter_mut().for_each(|row| row.truncate(count));
            self.fitted.clear();
        }
    }

    /// The simplest formula that has these values.
    pub(crate) fn fit(&mut self, values: &[i64]) -> Option<Formula> {
        if !varies(values) {
            return Some(Formula::Number(values[0]));
        }
        if let Some(known) = self.find(values).map(Formula::Measure).or_else(|| self.fitted.get(values).cloned()) {
            return Some(known);
        }
        let point = |(row, &value): (_, &i64)| (-LARGEST..LARGEST).contains(&value).then_some((row, value.into()));
        let points: Vec<Point> = self.rows.iter().map(Vec::as_slice).zip(values).map(point).collect::<Option<_>>()?;
        let formula = self.search(&points)?;
        self.fitted.insert(values.to_vec(), formula.clone());
        Some(formula)
    }

    fn search(&self, points: &[Point]) -> Option<Formula> {
        let singles = self.products(1);
        let beside_one = |term: &Formula| singles.iter().find_map(|single| on_plane([term, single], points));
        let lesser =
            |a: &Formula| singles.iter().find_map(|b| on_line(&a.clone().with(Operator::Min, b.clone()), points));
        (self.products(3).iter().find_map(|term| on_line(term, points)))
            .or_else(|| self.products(2).iter().find_map(beside_one))
            .or_else(|| singles.iter().find_map(|single| clamped(single, points)))
            .or_else(|| singles.iter().find_map(lesser))
            .or_else(|| self.products(2).iter().find_map(|term| rounded(term, points)))
    }

    /// The same for the floats of one dtype.
    pub(super) fn fit_floats(&mut self, values: &[f64], dtype: DType) -> Option<Number> {
        if values.iter().all(|value| value.to_bits() == values[0].to_bits()) {
            return Some(Number::Power { factor: values[0], base: Formula::Number(1), exponent: 1.0 });
        }
        let whole = values.iter().map(|&value| (value.fract() == 0.0).then_some(value as i64));
        if let Some(formula) = whole.collect::<Option<Vec<_>>>().and_then(|whole| self.fit(&whole)) {
            return Some(Number::Whole(formula));
        }
        let products = self.products(3);
        let mut bases =
            [0, -1, 1].iter().flat_map(|&by| products.iter().filter_map(move |it| it.by(Operator::Add, by)));
        bases.find_map(|base| [-1.0, 1.0, -0.5, 0.5, -2.0].iter().find_map(|&to| self.power(&base, to, values, dtype)))
    }

    fn power(&self, base: &Formula, exponent: f64, values: &[f64], dtype: DType) -> Option<Number> {
        let fitting = |factor: f64| {
            let number = Number::Power { factor, base: base.clone(), exponent };
            let fits = |(row, &value): (&Vec<i64>, &f64)| {
                number.at(row, dtype).is_some_and(|it| is_rounding(it.to_f64s()[0], value, dtype))
            };
            self.rows.iter().zip(values).all(fits).then_some(number)
        };
        let middle = values.len() / 2;
        let factor = values[middle] / (base.at(&self.rows[middle])? as f64).powf(exponent);
        let rough = fitting(factor)?;
        // The closure most likely had the shortest factor that fits.
        (0..6).find_map(|digits| fitting(format!("{factor:.digits$e}").parse().ok()?)).or(Some(rough))
    }

    /// The products of up to so many measures, the shortest first.
    fn products(&self, degree: usize) -> Vec<Formula> {
        let mut all = Vec::from_iter((0..self.count()).map(|index| (Formula::Measure(index), index)));
        let mut longest = 0..all.len();
        for _ in 1..degree {
            for at in longest.clone() {
                let (product, last) = all[at].clone();
                all.extend(
                    (last..self.count()).map(|it| (product.clone().with(Operator::Mul, Formula::Measure(it)), it)),
                );
            }
            longest = longest.end..all.len();
        }
        all.into_iter().map(|(product, _)| product).collect()
    }
}

pub(crate) fn varies<T: PartialEq>(values: &[T]) -> bool {
    values.iter().any(|value| *value != values[0])
}

fn value_of(term: &Formula, measures: &[i64]) -> Option<i128> {
    term.at(measures).filter(|value| (-LARGEST..LARGEST).contains(value)).map(i128::from)
}

fn holds(formula: &Formula, points: &[Point], times: i128) -> bool {
    points.iter().all(|&(measures, value)| formula.at(measures).map(i128::from) == Some(times * value))
}

/// `(a · term + b) / c`, with no remainder.
fn on_line(term: &Formula, points: &[Point]) -> Option<Formula> {
    let (x, y) = (value_of(term, points[0].0)?, points[0].1);
    let mut steps = points.iter().filter_map(|point| Some((value_of(term, point.0)? - x, point.1 - y)));
    let (run, rise) = steps.find(|step| step.0 != 0)?;
    let common = greatest_divisor(run.abs(), rise.abs()) * run.signum();
    let (a, c) = (rise / common, run / common);
    let numerator = term.by(Operator::Mul, a)?.by(Operator::Add, c * y - a * x)?;
    let line = holds(&numerator, points, c).then(|| numerator.by(Operator::Div, c))??;
    holds(&line, points, 1).then_some(line)
}

/// `a · first + b · second + c`.
fn on_plane(terms: [&Formula; 2], points: &[Point]) -> Option<Formula> {
    let located = |point: &Point| Some([value_of(terms[0], point.0)?, value_of(terms[1], point.0)?, point.1]);
    let [x, y, z] = located(&points[0])?;
    let mut steps = points.iter().filter_map(located).map(|it| [it[0] - x, it[1] - y, it[2] - z]);
    let u = steps.find(|it| it[..2] != [0, 0])?;
    let v = steps.find(|it| u[0] * it[1] != u[1] * it[0])?;
    let area = u[0] * v[1] - u[1] * v[0];
    let (a, b) = ((u[2] * v[1] - u[1] * v[2]) / area, (u[0] * v[2] - u[2] * v[0]) / area);
    let sum = terms[0].by(Operator::Mul, a)?.with(Operator::Add, terms[1].by(Operator::Mul, b)?);
    sum.by(Operator::Add, z - a * x - b * y).filter(|plane| holds(plane, points, 1))
}

/// A line that is held at a highest or a lowest value.
fn clamped(term: &Formula, points: &[Point]) -> Option<Formula> {
    let values = || points.iter().map(|point| point.1);
    [(Operator::Min, values().max()?), (Operator::Max, values().min()?)].into_iter().find_map(|(operator, limit)| {
        let free = Vec::from_iter(points.iter().copied().filter(|point| point.1 != limit));
        on_line(term, &free)?.by(operator, limit).filter(|it| holds(it, points, 1))
    })
}

/// A quotient that is rounded, or a remainder.
fn rounded(term: &Formula, points: &[Point]) -> Option<Formula> {
    let mut divisions = (2..=RUN as i128).flat_map(|divisor| (0..divisor).map(move |offset| (offset, divisor)));
    divisions.find_map(|(offset, divisor)| {
        let quotient = term.by(Operator::Add, offset)?.by(Operator::Div, divisor)?;
        on_line(&quotient, points).or_else(|| on_plane([&quotient, term], points))
    })
}

fn greatest_divisor(a: i128, b: i128) -> i128 {
    if b == 0 { a } else { greatest_divisor(b, a % b) }
}
