//! Einstein summation, as a series of contractions of two tensors.

use std::collections::BTreeMap;

use super::matmul::{Equation, Labels, labelled};
use super::{Operand, or_refuse, same_dtype};
use crate::eager::autocast;
use crate::error::{OrPanic, Result, ensure, error};
use crate::tensor::{DType, Tensor};

/// The next pair to contract is sought among so many operands, which keeps planning linear in their number.
const CANDIDATES: usize = 16;

impl Tensor {
    /// Multiplies the operands and sums over the axes whose letters are not in the output, as NumPy's `einsum` does.
    ///
    /// Without `->`, the output has the letters that occur once, in alphabetical order with capitals first. `...`
    /// stands for any number of axes, and a letter repeated in one operand takes a diagonal. Axes of size 1 broadcast.
    /// Three or more operands are contracted in pairs, in an order that keeps the intermediate results small.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (x, a) = (Tensor::new([[1.0, 2.0]]), Tensor::new([[1.0, 0.0], [0.0, 10.0]]));
    /// assert_eq!(Tensor::einsum("...i,ij,...j->...", [&x, &a, &x]).to_vec::<f64>(), [41.0]);
    /// assert_eq!(Tensor::einsum("ii", [&a]).item::<f64>(), 11.0);
    /// ```
    ///
    /// # Panics
    /// If the equation is malformed or does not fit the operands, or their dtypes differ.
    #[track_caller]
    pub fn einsum(equation: &str, operands: impl IntoIterator<Item = impl Operand>) -> Tensor {
        let mut tensors = Vec::new();
        for operand in operands {
            let dtype = operand.dtype();
            tensors.push(operand.into_input(dtype).into_owned());
        }
        einsum(equation, &tensors)
    }
}

#[track_caller]
fn einsum(equation: &str, operands: &[Tensor]) -> Tensor {
    let parsed = Parsed::new(equation, operands).map_err(|error| error.context(format_args!("in {equation:?}")));
    let Parsed { inputs, output, sizes } = or_refuse("Einsum", &operands.iter().collect::<Vec<_>>(), parsed);
    let mut terms = Vec::new();
    for (labels, operand) in inputs.into_iter().zip(operands) {
        // In mixed precision the products choose the dtype.
        let tensor = if autocast::is_on() { operand.clone() } else { operand.widened() };
        terms.push(Term { labels, tensor }.without_diagonals().without_broadcasts(&sizes));
    }
    // How many of the terms and the output have each label.
    let mut uses = BTreeMap::new();
    for &label in terms.iter().flat_map(|term| &term.labels).chain(&output) {
        *uses.entry(label).or_insert(0) += 1;
    }
    for term in &mut terms {
        term.sum_where(|label| uses[&label] == 1);
    }
    while terms.len() > 1 {
        let (first, second, kept) = cheapest_pair(&terms, &uses, &sizes);
        let (right, left) = (terms.remove(second), terms.remove(first));
        let labels = if terms.is_empty() { output.clone() } else { kept };
        left.labels
            .iter()
            .filter(|label| right.labels.contains(label))
            .for_each(|&label| *uses.entry(label).or_default() -= 1);
        let equation = Equation { left: left.labels, right: right.labels, output: labels.clone() };
        terms.push(Term { labels, tensor: equation.run(&left.tensor, &right.tensor, None).or_panic() });
    }
    let result = terms.remove(0).arranged(&output);
    if autocast::is_on() { result } else { result.into_dtype(operands[0].dtype()) }
}

/// The two terms whose contraction shrinks the data most, and the labels that it must keep.
fn cheapest_pair(terms: &[Term], uses: &BTreeMap<i64, usize>, sizes: &BTreeMap<i64, usize>) -> (usize, usize, Labels) {
    let size = |labels: &Labels| labels.iter().map(|label| sizes[label] as f64).product::<f64>();
    let (mut best, mut least) = ((0, 1, Labels::new()), f64::MAX);
    let candidates = terms.len().saturating_sub(CANDIDATES)..terms.len();
    for (first, second) in
        candidates.clone().flat_map(|second| (candidates.start..second).map(move |first| (first, second)))
    {
        let (left, right) = (&terms[first].labels, &terms[second].labels);
        let from_left = left.iter().filter(|label| !right.contains(label) || uses[label] > 2);
        let kept = from_left.chain(right.iter().filter(|label| !left.contains(label))).copied().collect();
        let growth = (size(&kept) - size(left) - size(right)).min(f64::MAX);
        if growth <= least {
            (best, least) = ((first, second, kept), growth);
        }
    }
    best
}

/// A tensor with a label for each axis.
struct Term {
    labels: Labels,
    tensor: Tensor,
}

impl Term {
    #[track_caller]
    fn without_diagonals(mut self) -> Self {
        let same = |labels: &Labels| {
            (0..labels.len())
                .find_map(|second| Some((labels[..second].iter().position(|&label| label == labels[second])?, second)))
        };
        while let Some((first, second)) = same(&self.labels) {
            let others = (0..self.labels.len()).filter(|axis| ![first, second].contains(axis));
            self.tensor = self.tensor.permute(others.chain([first, second]).collect::<Vec<_>>()).diagonal(0);
            self.labels.remove(second);
            let label = self.labels.remove(first);
            self.labels.push(label);
        }
        self
    }

    #[track_caller]
    fn without_broadcasts(self, sizes: &BTreeMap<i64, usize>) -> Self {
        let axes = self.labels.iter().copied().zip(self.tensor.shape().iter().copied());
        let (labels, shape): (Labels, Vec<usize>) = axes.filter(|(label, size)| sizes[label] == *size).unzip();
        if labels.len() == self.labels.len() { self } else { Self { labels, tensor: self.tensor.reshape(shape) } }
    }

    #[track_caller]
    fn sum_where(&mut self, is_summed: impl Fn(i64) -> bool) {
        let axes: Vec<usize> = (0..self.labels.len()).filter(|&axis| is_summed(self.labels[axis])).collect();
        if !axes.is_empty() {
            self.tensor = self.tensor.sum(axes).rounded_to(self.tensor.dtype());
            self.labels.retain(|label| !is_summed(*label));
        }
    }

    #[track_caller]
    fn arranged(self, order: &Labels) -> Tensor {
        let axes: Vec<usize> = (0..order.len()).collect();
        // Even the identity is an op, so that the result is never the operand itself.
        self.tensor.permute(order.iter().filter_map(|&label| labelled(&self.labels, &axes, label)).collect::<Vec<_>>())
    }
}

/// An equation that fits its operands. A letter's label is its code, and the axes of `...` count back from -1.
struct Parsed {
    inputs: Vec<Labels>,
    output: Labels,
    sizes: BTreeMap<i64, usize>,
}

impl Parsed {
    fn new(equation: &str, operands: &[Tensor]) -> Result<Self> {
        let equation: String = equation.split_whitespace().collect();
        let (inputs, output) =
            equation.split_once("->").map_or((&*equation, None), |(inputs, output)| (inputs, Some(output)));
        let count = inputs.split(',').count();
        ensure!(count == operands.len(), "the equation has {count} operands, but {} were given", operands.len());
        same_dtype(&operands.iter().map(Tensor::spec).collect::<Vec<_>>())?;
        ensure!(operands[0].dtype() != DType::Bool, "it is not defined for bool: `cast` to a number first");
        let mut parsed = Self { inputs: Vec::new(), output: Labels::new(), sizes: BTreeMap::new() };
        for (subscripts, operand) in inputs.split(',').zip(operands) {
            parsed.add_input(subscripts, operand.shape())?;
        }
        let dots = parsed.sizes.range(..0).count();
        let occurs_once = |label: &i64| parsed.inputs.iter().flatten().filter(|&each| each == label).count() == 1;
        parsed.output = match output {
            Some(subscripts) => labels(subscripts, |_| dots)?,
            None => parsed.sizes.keys().copied().filter(|label| *label < 0 || occurs_once(label)).collect(),
        };
        for (axis, label) in parsed.output.iter().enumerate() {
            ensure!(parsed.sizes.contains_key(label), "{} is in the output, but in no operand", name(*label));
            ensure!(!parsed.output[..axis].contains(label), "{} is in the output twice", name(*label));
        }
        Ok(parsed)
    }

    fn add_input(&mut self, subscripts: &str, shape: &[usize]) -> Result<()> {
        let labels = labels(subscripts, |letters| shape.len().saturating_sub(letters))?;
        ensure!(
            labels.len() == shape.len(),
            "{subscripts:?} names {} axes, but its operand has {}",
            labels.len(),
            shape.len()
        );
        for (&label, &size) in labels.iter().zip(shape) {
            let (first, known) =
                (labelled(&labels, shape, label).unwrap_or(size), self.sizes.entry(label).or_insert(size));
            ensure!(first == size, "{} takes a diagonal, but its axes have sizes {first} and {size}", name(label));
            ensure!(
                *known == size || *known == 1 || size == 1,
                "{} has size {known}, and also size {size}",
                name(label)
            );
            *known = if size == 1 { *known } else { size };
        }
        self.inputs.push(labels);
        Ok(())
    }
}

/// `dots` is told how many letters there are, and says how many axes `...` stands for.
fn labels(subscripts: &str, dots: impl Fn(usize) -> usize) -> Result<Labels> {
    let (before, after, dots) = match subscripts.split_once("...") {
        Some((before, after)) => (before, after, dots(before.len() + after.len())),
        None => (subscripts, "", 0),
    };
    let letter = |letter: char| match letter {
        'a'..='z' | 'A'..='Z' => Ok(letter as i64),
        _ => Err(error!(InvalidArgument, "{subscripts:?} holds {letter:?}, but may hold only letters and one `...`")),
    };
    before.chars().map(letter).chain((-(dots as i64)..0).map(Ok)).chain(after.chars().map(letter)).collect()
}

fn name(label: i64) -> String {
    u8::try_from(label).map_or_else(|_| format!("axis {label} of `...`"), |letter| format!("`{}`", char::from(letter)))
}
