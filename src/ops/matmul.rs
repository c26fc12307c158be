//! Products of two tensors. Each is a contraction: its axes carry labels, and those that the output lacks are summed.

use smallvec::SmallVec;

use super::batching::Batched;
use super::operand::run_binary;
use super::{MaybeOperand, Operand, same_dtype};
use crate::eager::facts::Share::{Cut, Term, Whole};
use crate::eager::facts::{Autocast, AxisMap, CallSpec, Linearity, Way};
use crate::eager::{AttrType, Attrs, Batch, Call, Input, Op, Primitive, attrs, define_ops, run_all, run_with_optional};
use crate::error::{OrPanic, Result, ensure};
use crate::kernels::contraction::{Addend, AxisLoop, contract, contract_integers};
use crate::kernels::simd::Lane;
use crate::tensor::{DType, Element, Shape, Spec, Tensor, layout};

/// A complex product with more than this for each element, as square ones have past 192 rows, is made of three real ones.
const FLOPS_WORTH_A_SUM: u128 = 512;

define_ops!(
    pub(crate) static MATMUL: Op = Op::new("MatMul", 2..=2, infer_matmul, product)
        .with_axes(AxisMap::Listed(|call| product_ways(&MATMUL, call)))
        .with_batching(|batch| product_batch(&MATMUL, batch))
        .linear(Linearity::Product)
        .with_flops(|call| product_flops(&MATMUL, call))
        .with_autocast(Autocast::Half)
        .with_primitive(|x, attrs| primitive(&MATMUL, x, attrs))
        .with_decomposition(|x, attrs| decompose(&MATMUL, x, attrs))
        .on_complex(|x, attrs| complex_product(&MATMUL, x, attrs));

    /// Inputs: `x`, the weight, and perhaps a bias.
    pub(crate) static LINEAR: Op = Op::new("Linear", 2..=3, infer_linear, product)
        .with_axes(AxisMap::Listed(|call| product_ways(&LINEAR, call)))
        .with_batching(|batch| product_batch(&LINEAR, batch))
        .linear(Linearity::Product)
        .with_flops(|call| product_flops(&LINEAR, call))
        .with_autocast(Autocast::Half)
        .with_primitive(|x, attrs| primitive(&LINEAR, x, attrs))
        .with_decomposition(|x, attrs| decompose(&LINEAR, x, attrs))
        .on_complex(|x, attrs| complex_product(&LINEAR, x, attrs));

    /// The general form, which `einsum` and every product's gradient use. A third input is added to the result.
    pub(crate) static CONTRACT: Op = Op::new("Contract", 2..=3, infer_contract, product)
        .with_attrs(&[("left", AttrType::Ints), ("right", AttrType::Ints), ("output", AttrType::Ints)])
        .with_axes(AxisMap::Listed(|call| product_ways(&CONTRACT, call)))
        .with_batching(|batch| product_batch(&CONTRACT, batch))
        .linear(Linearity::Product)
        .with_flops(|call| product_flops(&CONTRACT, call))
        .with_autocast(Autocast::Half)
        .with_primitive(|x, attrs| primitive(&CONTRACT, x, attrs))
        .with_decomposition(|x, attrs| decompose(&CONTRACT, x, attrs))
        .on_complex(|x, attrs| complex_product(&CONTRACT, x, attrs));
);

impl Tensor {
    /// The matrix product over the last two axes, with the others broadcast, as in NumPy. A vector stands for a row on
    /// the left and for a column on the right, and gives the result no axis.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let a = Tensor::new([[1.0, 2.0], [3.0, 4.0]]);
    /// assert_eq!(a.matmul(Tensor::new([1.0, 10.0])).to_vec::<f64>(), [21.0, 43.0]);
    /// assert_eq!(Tensor::ones([5, 3, 2], DType::F64).matmul(a.t()).shape(), [5, 3, 2]);
    /// ```
    ///
    /// # Panics
    /// If an operand is a scalar, the inner sizes or the dtypes differ, or the other axes do not broadcast.
    #[track_caller]
    pub fn matmul(&self, right: impl Operand) -> Tensor {
        run_binary(&MATMUL, self, right)
    }

    /// `self · weightᵀ + bias` in one pass, for a weight of shape `[outputs, inputs]`. The bias may be `None`.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (weight, bias) = (Variable::new(Tensor::new([[1.0, 10.0]])), Variable::new(Tensor::new([0.5])));
    /// assert_eq!(Tensor::new([[1.0, 2.0], [3.0, 4.0]]).linear(&weight, &bias).to_vec::<f64>(), [21.5, 43.5]);
    /// ```
    ///
    /// # Panics
    /// If the last axes of `self` and the weight differ, the dtypes differ, or the bias does not fit the result.
    #[track_caller]
    pub fn linear(&self, weight: impl Operand, bias: impl MaybeOperand) -> Tensor {
        let dtype = self.dtype();
        run_with_optional(&LINEAR, [self.into(), weight.into_input(dtype)], bias.into_optional_input(dtype), attrs!())
            .or_panic()
    }
}

pub(crate) type Labels = SmallVec<[i64; 4]>;

/// A label for each axis of the operands and the output. Axes with one label have one size, and an output axis whose
/// label is new has size 1.
pub(crate) struct Equation {
    pub(crate) left: Labels,
    pub(crate) right: Labels,
    pub(crate) output: Labels,
}

impl Equation {
    /// What one of this file's ops computes from operands that its inference accepts.
    pub(crate) fn of(op: &Op, left: &[usize], right: &[usize], attrs: &Attrs) -> Self {
        if *op == CONTRACT {
            let [left, right, output] = ["left", "right", "output"].map(|name| Labels::from_slice(attrs.ints(name)));
            return Self { left, right, output };
        }
        const ROW: i64 = -1;
        const INNER: i64 = -2;
        const COLUMN: i64 = -3;
        let [left_batch, right_batch] = [left, right].map(|shape| &shape[..shape.len().saturating_sub(2)]);
        let batch = left_batch.len().max(right_batch.len());
        // An axis that is broadcast gets a label of its own, so that its gradient is summed as it is computed.
        let labels = |own: &[usize], other: &[usize], matrix: &[i64]| -> Labels {
            let label = |from_end: usize| {
                let is_broadcast = own[own.len() - from_end] == 1
                    && other.len().checked_sub(from_end).is_some_and(|axis| other[axis] != 1);
                (batch - from_end + if is_broadcast { batch } else { 0 }) as i64
            };
            (1..=own.len()).rev().map(label).chain(matrix.iter().copied()).collect()
        };
        let (rows, columns) = ((left.len() > 1).then_some(ROW), (right.len() > 1).then_some(COLUMN));
        let right_matrix: &[i64] = match columns {
            None => &[INNER],
            Some(_) if *op == LINEAR => &[COLUMN, INNER],
            Some(_) => &[INNER, COLUMN],
        };
        Self {
            left: labels(left_batch, right_batch, if rows.is_some() { &[ROW, INNER] } else { &[INNER] }),
            right: labels(right_batch, left_batch, right_matrix),
            output: (0..batch as i64).chain(rows).chain(columns).collect(),
        }
    }

    #[track_caller]
    pub(crate) fn run(&self, left: &Tensor, right: &Tensor, addend: Option<Tensor>) -> Result<Tensor> {
        let attrs = attrs!(left = &*self.left, right = &*self.right, output = &*self.output);
        run_with_optional(&CONTRACT, [left.into(), right.into()], addend.map(Input::from), attrs)
    }

    /// The order of the primitive's result: the batch, then the left operand's own axes, and then the right one's.
    fn natural_output(&self) -> Labels {
        let batch = self.output.iter().filter(|label| self.left.contains(label) && self.right.contains(label));
        let own = |labels: &Labels, other: &Labels| {
            labels.iter().filter(|it| !other.contains(it)).copied().collect::<Labels>()
        };
        batch.copied().chain(own(&self.left, &self.right)).chain(own(&self.right, &self.left)).collect()
    }

    /// The size of the axes with this label, if an operand has one.
    fn size(&self, label: i64, left: &[usize], right: &[usize]) -> Option<usize> {
        labelled(&self.left, left, label).or_else(|| labelled(&self.right, right, label))
    }

    /// Finishes inference, once the operands' shapes are known to fit.
    fn infer(&self, inputs: &[&Spec]) -> Result<Vec<Spec>> {
        same_dtype(inputs)?;
        ensure!(inputs[0].dtype() != DType::Bool, "it is not defined for bool: `cast` to a number first");
        let size = |&label| self.size(label, inputs[0].shape(), inputs[1].shape()).unwrap_or(1);
        let shape: Shape = self.output.iter().map(size).collect();
        if let Some(bias) = inputs.get(2).map(|bias| bias.shape()) {
            let fits = layout::broadcast_shapes(bias, &shape).is_ok_and(|both| both == shape);
            ensure!(fits, "the bias, of shape {bias:?}, does not broadcast to the result's shape {shape:?}");
        }
        Ok(vec![inputs[0].with_shape(shape)])
    }

    fn loops(&self, left: &Tensor, right: &Tensor, out: &Tensor, bias: Option<&Tensor>) -> SmallVec<[AxisLoop; 8]> {
        let bias = bias.map(|bias| layout::broadcast_strides(bias.shape(), bias.strides(), out.shape()));
        let each = |&label: &i64| {
            let stride = |labels, strides| labelled(labels, strides, label).unwrap_or(0);
            let strides = [(&self.left, left), (&self.right, right), (&self.output, out)];
            let len = self.size(label, left.shape(), right.shape()).unwrap_or(1);
            AxisLoop::new(len, strides.map(|(labels, tensor)| stride(labels, tensor.strides())))
                .with_addend(bias.as_ref().map_or(0, |strides| stride(&self.output, strides)))
        };
        self.left.iter().chain(self.right.iter().filter(|label| !self.left.contains(label))).map(each).collect()
    }
}

/// The value for the axis that has `label`.
pub(crate) fn labelled<T: Copy>(labels: &[i64], values: &[T], label: i64) -> Option<T> {
    labels.iter().position(|&each| each == label).map(|axis| values[axis])
}

fn infer_matmul(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (left, right) = (inputs[0].shape(), inputs[1].shape());
    ensure!(!left.is_empty() && !right.is_empty(), "an operand has no axes: use `*` to multiply by a scalar");
    let [left_batch, right_batch] = [left, right].map(|shape| &shape[..shape.len().saturating_sub(2)]);
    let (columns, rows) = (left[left.len() - 1], right[right_batch.len()]);
    ensure!(columns == rows, "the inner sizes differ: {columns} columns on the left, and {rows} rows on the right");
    layout::broadcast_shapes(left_batch, right_batch).map_err(|error| error.context("the batch axes"))?;
    Equation::of(&MATMUL, left, right, attrs).infer(inputs)
}

fn infer_linear(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (x, weight) = (inputs[0].shape(), inputs[1].shape());
    ensure!(matches!(weight.len(), 1 | 2), "the weight must have the shape [outputs, inputs] or [inputs]");
    let features = weight[weight.len() - 1];
    ensure!(x.last() == Some(&features), "the weight takes {features} features, which the input's last axis must hold");
    Equation::of(&LINEAR, x, weight, attrs).infer(inputs)
}

fn infer_contract(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (left, right) = (inputs[0].shape(), inputs[1].shape());
    let equation = Equation::of(&CONTRACT, left, right, attrs);
    for (labels, rank) in
        [(&equation.left, left.len()), (&equation.right, right.len()), (&equation.output, equation.output.len())]
    {
        let repeats = (0..labels.len()).any(|axis| labels[..axis].contains(&labels[axis]));
        ensure!(labels.len() == rank && !repeats, "{labels:?} must hold a different label for each of {rank} axes");
    }
    for (&label, &size) in equation.right.iter().zip(right) {
        let other = labelled(&equation.left, left, label).unwrap_or(size);
        ensure!(other == size, "label {label} has size {other} on the left, but {size} on the right");
    }
    equation.infer(inputs)
}

/// Any label may be cut. If it is summed over, the addend must be in terms too.
fn product_ways(op: &Op, call: &CallSpec) -> Vec<Way> {
    let Equation { left, right, output } = Equation::of(op, call.input(0), call.input(1), call.attrs);
    let summed = left.iter().filter(|label| !output.contains(label));
    let cutting = |label: &i64| {
        let [left, right, output] = [&left, &right, &output].map(|labels| labels.iter().position(|it| it == label));
        let mut way = Way::new(&[left, right].map(|axis| axis.map_or(Whole, Cut)), &[output.map_or(Term, Cut)]);
        way.inputs.extend((2..call.inputs.len()).map(|addend| output.map_or(Term, |axis| call.aligned(addend, axis))));
        way
    };
    output.iter().chain(summed).map(cutting).collect()
}

/// The batch is one more label.
fn product_batch(op: &Op, batch: &mut Batch) -> Batched {
    let example = batch.example;
    (2..batch.inputs.len()).for_each(|addend| batch.align(addend, example.output().len()));
    if batch.is_shared(0) && batch.is_shared(1) {
        let addend = batch.inputs.remove(2);
        return Ok(Some(vec![batch.run(example.attrs)?.remove(0) + addend]));
    }
    let Equation { mut left, mut right, mut output } =
        Equation::of(op, example.input(0), example.input(1), example.attrs);
    let is_new = |label: &i64| [&left, &right, &output].iter().all(|labels| !labels.contains(label));
    let label = (0..).find(is_new).expect("there are fewer axes than labels");
    for (labels, is_batched) in [(&mut left, batch.batched[0]), (&mut right, batch.batched[1]), (&mut output, true)] {
        if is_batched {
            labels.insert(0, label);
        }
    }
    let inputs = batch.inputs.drain(..).map(Input::Owned).collect();
    run_all(&CONTRACT, inputs, attrs!(left = &*left, right = &*right, output = &*output)).map(Some)
}

/// Two for each combination of the labels, or eight for complex numbers.
fn product_flops(op: &Op, call: &CallSpec) -> u128 {
    let Equation { left, right, .. } = Equation::of(op, call.input(0), call.input(1), call.attrs);
    let only_right = right.iter().zip(call.input(1)).filter(|(label, _)| !left.contains(label));
    let each = if call.inputs[0].dtype().is_complex() { 8 } else { 2 };
    each * call.inputs[0].numel() as u128 * only_right.map(|(_, &size)| size as u128).product::<u128>()
}

fn product(call: &mut Call) -> Result<Vec<Tensor>> {
    match call.input(0).dtype() {
        DType::F64 => float_product::<f64>(call),
        DType::F32 | DType::F16 | DType::BF16 => float_product::<f32>(call),
        DType::I32 | DType::I64 | DType::U8 | DType::Bool => integer_product(call),
        DType::C64 | DType::C128 => unreachable!("complex numbers go by their parts"),
    }
}

fn float_product<T: Lane + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (spec, has_addend) = (&call.outputs[0], call.inputs().len() == 3);
    let total = if has_addend && call.input(2).spec() == spec { call.reuse(2) } else { None };
    let (left, right, bias) = (call.input(0), call.input(1), call.inputs().nth(2).filter(|_| total.is_none()));
    let addend = match (&total, bias) {
        (Some(_), _) => Addend::Output,
        (None, Some(bias)) => Addend::Bias(bias.source()),
        (None, None) => Addend::Zero,
    };
    let mut out = total.map_or_else(|| Tensor::allocate(spec), Ok)?;
    let loops = Equation::of(call.op, left.shape(), right.shape(), call.attrs).loops(left, right, &out, bias);
    contract::<T>(&loops, left.source(), right.source(), addend, out.target());
    Ok(vec![out])
}

fn integer_product(call: &mut Call) -> Result<Vec<Tensor>> {
    let (spec, zero) = (&call.outputs[0], Tensor::scalar(0i64, DType::I64));
    let (left, right) = (call.input(0).in_dtype(DType::I64)?, call.input(1).in_dtype(DType::I64)?);
    let mut out = Tensor::allocate(&spec.with_dtype(DType::I64))?;
    out.copy_from(call.inputs().nth(2).unwrap_or(&zero));
    let loops = Equation::of(call.op, left.shape(), right.shape(), call.attrs).loops(&left, &right, &out, None);
    contract_integers(&loops, left.source(), right.source(), out.values_mut());
    Ok(vec![out.in_dtype(spec.dtype())?.into_owned()])
}

/// Four real products, or three where that pays for more sums. The real part then has the rounding of the imaginary one.
fn complex_product(op: &Op, inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let equation = Equation::of(op, inputs[0].shape(), inputs[1].shape(), attrs);
    let ([a, b], [c, d]) = (inputs[0].parts(), inputs[1].parts());
    let specs = [inputs[0].spec(), inputs[1].spec()];
    let outputs = &equation.infer(&specs)?;
    let elements = (a.numel() + c.numel() + outputs[0].numel()) as u128;
    if product_flops(op, &CallSpec { inputs: &specs, outputs, attrs }) > FLOPS_WORTH_A_SUM * elements {
        let (ad, bc) = (equation.run(&a, &d, None)?, equation.run(&b, &c, None)?);
        let product = Tensor::complex(equation.run(&(a + b), &(c - d), Some(&ad - &bc))?, ad + bc);
        return Ok(vec![inputs[2..].iter().fold(product, |sum, addend| sum + addend)]);
    }
    let [real, imag] = inputs.get(2).map_or([None, None], |addend| addend.parts().map(Some));
    let imag = equation.run(&a, &d, Some(equation.run(&b, &c, imag)?))?;
    let (b, d) = if b.numel() < d.numel() { (-b, d) } else { (b, -d) };
    let real = equation.run(&a, &c, Some(equation.run(&b, &d, real)?))?;
    Ok(vec![Tensor::complex(real, imag)])
}

fn primitive(op: &Op, inputs: &[&Spec], attrs: &Attrs) -> Option<Primitive> {
    let equation = Equation::of(op, inputs[0].shape(), inputs[1].shape(), attrs);
    let Equation { left, right, output } = &equation;
    let shared_axes = |among: Labels| {
        let shared = || among.iter().filter(|label| left.contains(label) && right.contains(label));
        [left, right].map(|labels| shared().filter_map(|label| labels.iter().position(|it| it == label)).collect())
    };
    let summed = shared_axes(left.iter().filter(|label| !output.contains(label)).copied().collect());
    (inputs.len() == 2 && equation.natural_output() == *output)
        .then(|| Primitive::Contract { batch: shared_axes(output.clone()), summed })
}

fn decompose(op: &Op, inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let given = Equation::of(op, inputs[0].shape(), inputs[1].shape(), attrs);
    let spec = given.infer(&[inputs[0].spec(), inputs[1].spec()])?.remove(0);
    let (mut left, left_labels) = without_lone_axes(&inputs[0], &given.left, &given.right, &given.output);
    let (mut right, right_labels) = without_lone_axes(&inputs[1], &given.right, &given.left, &given.output);
    // Halves are rounded once, after every sum.
    if inputs.len() == 3 || left.dtype() != right.dtype() {
        (left, right) = (left.widened(), right.widened());
    }
    let output = given.output.iter().filter(|label| left_labels.contains(label) || right_labels.contains(label));
    let mut equation = Equation { output: output.copied().collect(), left: left_labels, right: right_labels };
    if equation.output.last().is_some_and(|last| !equation.right.contains(last)) {
        // This often spares a transposition.
        std::mem::swap(&mut left, &mut right);
        std::mem::swap(&mut equation.left, &mut equation.right);
    }
    let natural = equation.natural_output();
    let wanted = std::mem::replace(&mut equation.output, natural);
    let order: Vec<_> = wanted.iter().filter_map(|label| equation.output.iter().position(|it| it == label)).collect();
    let mut product = equation.run(&left, &right, None)?.permute(order).reshape(spec.shape());
    if let Some(addend) = inputs.get(2) {
        product += addend.widened();
    }
    Ok(vec![product.into_dtype(spec.dtype())])
}

/// An operand summed over the axes that neither the other operand nor the output has, and its remaining labels.
fn without_lone_axes(x: &Tensor, labels: &[i64], other: &[i64], output: &[i64]) -> (Tensor, Labels) {
    let (kept, lone): (Vec<usize>, Vec<usize>) =
        (0..x.rank()).partition(|&axis| other.contains(&labels[axis]) || output.contains(&labels[axis]));
    let summed = match lone.iter().all(|&axis| x.shape()[axis] == 1) {
        true => x.reshape(kept.iter().map(|&axis| x.shape()[axis]).collect::<Vec<_>>()),
        false => x.widened().sum(lone),
    };
    (summed, kept.iter().map(|&axis| labels[axis]).collect())
}
