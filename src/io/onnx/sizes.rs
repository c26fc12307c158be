//! Makes one model of those that a function gives at each of some sizes.
//!
//! ONNX takes shapes and positions as inputs, so such models differ only in constants. Each that varies is replaced by
//! the steps that compute it from the sizes.

use super::model::Attribute::{self, Int};
use super::model::{Block, Id, Model, Origin, Port, Size, Slot, Step};
use super::writer::{Style, Value, Writer, ints};
use crate::function::OpenAxis;
use crate::function::open::constants::{Contents, FEW, Stretch, is_identical};
use crate::function::open::formula::{Formula, Measures, Number, Operator, varies};
use crate::{DType, Result, Spec, Tensor};

/// Where two models first differ in more than their constants.
pub(super) fn difference(a: &Model, b: &Model) -> Option<Origin> {
    let is_alike = |&id: &Id| {
        let [a, b] = [a, b].map(|model| &model.slots[id]);
        let form = |slot: &Slot| (slot.dtype, slot.shape.as_ref().map(Vec::len), slot.constant.is_some());
        form(a) == form(b)
    };
    first_difference(&a.main, &b.main, &is_alike)
}

fn first_difference(a: &Block, b: &Block, is_alike: &dyn Fn(&Id) -> bool) -> Option<Origin> {
    for (x, y) in a.steps.iter().zip(&b.steps) {
        let within = x.bodies().zip(y.bodies()).find_map(|(x, y)| first_difference(x, y, is_alike));
        if within.is_some() || x != y || !x.inputs.iter().chain(&x.outputs).all(is_alike) {
            return within.or(Some(x.origin));
        }
    }
    let last = a.steps.last().or(b.steps.last()).map_or_else(Origin::of_function, |step| step.origin);
    (a.steps.len() != b.steps.len() || a.outputs != b.outputs).then_some(last)
}

pub(super) const UNFITTED: &str =
    "it depends on the open sizes in a way that ONNX cannot say. Leave fewer of them open";

/// The models have no [`difference`], and their main blocks end with a token if `has_token`.
pub(super) fn merged(
    models: &[&Model],
    samples: &[&[usize]],
    axes: &[OpenAxis],
    has_token: bool,
    style: Style,
) -> Result<Model> {
    let writer = Writer::new(style);
    let values = vec![writer.absent(); models[0].slots.len()];
    let mut merger =
        Merger { writer: &writer, models, axes, measures: Measures::new(samples), sizes: Vec::new(), values };
    let main = &models[0].main;
    let (mut block, _) = writer.block(&merger.specs(&main.inputs), &mut |inputs| {
        merger.sizes = axes.iter().map(|axis| size_of_axis(axis, inputs)).collect();
        let mut outputs = merger.steps(main, inputs)?;
        outputs.split_off(outputs.len() - usize::from(has_token)).into_iter().for_each(|token| writer.require(token));
        if let Some(token) = writer.take_token() {
            let shape = outputs[0].giving(DType::I64, "Shape", &[], vec![]) + token;
            outputs[0] = outputs[0].with("Reshape", &[shape], vec![("allowzero", Int(1))]);
        }
        Ok(outputs)
    })?;
    merger.declare(&mut block, main);
    writer.finish(block).shared()
}

/// As a vector of one i64, like every size here.
fn size_of(value: Value, axis: usize) -> Value {
    value.giving(DType::I64, "Shape", &[], vec![("start", Int(axis as i64)), ("end", Int(axis as i64 + 1))])
}

/// It also checks the size, since nothing is known of those outside the range.
fn size_of_axis<'w>(axis: &OpenAxis, inputs: &[Value<'w>]) -> Value<'w> {
    let sizes = Vec::from_iter(axis.places.iter().map(|&[input, at]| size_of(inputs[input], at)));
    let (size, writer) = (sizes[0], sizes[0].writer);
    let [least, greatest] = [axis.range.start(), axis.range.end()].map(|&it| writer.int(it as i64));
    let mut nearest = size.op("Clip", &[least, greatest]);
    if axis.multiple > 1 {
        nearest = nearest - nearest.op("Mod", &[writer.int(axis.multiple as i64)]);
    }
    sizes
        .iter()
        .for_each(|size| writer.check(size.compare("Equal", nearest), format!("the inputs must have one {axis}")));
    size
}

struct Merger<'a, 'w> {
    writer: &'w Writer,
    models: &'a [&'a Model],
    axes: &'a [OpenAxis],
    measures: Measures,
    /// Each of the measures.
    sizes: Vec<Value<'w>>,
    /// By the models' own numbers, but for constants.
    values: Vec<Value<'w>>,
}

impl<'w> Merger<'_, 'w> {
    fn specs(&self, ports: &[Port]) -> Vec<Spec> {
        ports.iter().map(|port| Spec::scalar(self.models[0].slots[port.id].dtype)).collect()
    }

    /// For each axis of a value whose shape is known, its size in each model.
    fn shapes(&self, id: Id) -> Option<Vec<Vec<i64>>> {
        let shapes = self.models.iter().map(|model| model.slots[id].shape.as_ref()).collect::<Option<Vec<_>>>()?;
        Some((0..shapes[0].len()).map(|axis| shapes.iter().map(|shape| shape[axis] as i64).collect()).collect())
    }

    fn declare(&self, new: &mut Block, old: &Block) {
        let size = |sizes: &Vec<i64>| match self.measures.find(sizes).and_then(|index| self.axes.get(index)) {
            _ if !varies(sizes) => Size::Fixed(sizes[0] as usize),
            Some(axis) => Size::Named(axis.name.clone()),
            None => Size::Unknown,
        };
        for (new, old) in new.inputs.iter_mut().zip(&old.inputs).chain(new.outputs.iter_mut().zip(&old.outputs)) {
            new.sizes = self.shapes(old.id).expect("a port has a shape").iter().map(size).collect();
        }
    }

    /// Writes the steps of a block, and returns its outputs.
    fn steps(&mut self, block: &Block, inputs: &[Value<'w>]) -> Result<Vec<Value<'w>>> {
        let outer = self.sizes.len();
        block.inputs.iter().zip(inputs).for_each(|(port, &input)| self.values[port.id] = input);
        for step in &block.steps {
            self.writer.origin.set(step.origin);
            let is_idle = ["Reshape", "Expand"].contains(&step.op)
                && self.shapes(step.inputs[0]).is_some_and(|it| Some(it) == self.shapes(step.outputs[0]));
            let outputs = if is_idle { vec![self.value(step.inputs[0])?] } else { self.step(step)? };
            for (&id, output) in step.outputs.iter().zip(outputs) {
                self.values[id] = output;
                for (axis, sizes) in self.shapes(id).iter().flatten().enumerate() {
                    self.sizes.extend(self.measures.add(sizes).then(|| size_of(output, axis)));
                }
            }
        }
        let outputs = block.outputs.iter().map(|port| self.value(port.id)).collect();
        self.measures.truncate(outer);
        self.sizes.truncate(outer);
        outputs
    }

    fn step(&mut self, step: &Step) -> Result<Vec<Value<'w>>> {
        let (writer, mut inputs, mut attributes) = (self.writer, Vec::new(), Vec::new());
        for (place, &id) in step.inputs.iter().enumerate() {
            let inferred = (step.op == "Reshape" && place == 1).then(|| self.shape_with_one_unknown(step.outputs[0]));
            inputs.push(inferred.flatten().map_or_else(|| self.value(id), Ok)?.id);
        }
        for (name, attribute) in &step.attributes {
            let Attribute::Body(body) = attribute else {
                attributes.push((*name, attribute.clone()));
                continue;
            };
            let (mut block, _) = writer.block(&self.specs(&body.inputs), &mut |inputs| self.steps(body, inputs))?;
            self.declare(&mut block, body);
            attributes.push((*name, Attribute::Body(block)));
        }
        let values = Vec::from_iter(step.outputs.iter().map(|&id| writer.declare(self.models[0].slots[id].dtype)));
        let outputs = values.iter().map(|value| value.id).collect();
        writer.push(Step { op: step.op, inputs, outputs, attributes, origin: step.origin, note: step.note.clone() });
        Ok(values)
    }

    /// A value's shape as a constant with -1 for the size that varies, if only one does and the others settle it.
    fn shape_with_one_unknown(&self, id: Id) -> Option<Value<'w>> {
        let shape = Vec::from_iter(self.shapes(id)?.iter().map(|sizes| if varies(sizes) { -1 } else { sizes[0] }));
        (shape.iter().filter(|&&size| size <= 0).eq(&[-1])).then(|| self.writer.ints(&shape))
    }

    fn value(&mut self, id: Id) -> Result<Value<'w>> {
        let constants = self.models.iter().map(|model| model.slots[id].constant.as_ref());
        let Some(constants) = constants.collect::<Option<Vec<_>>>() else { return Ok(self.values[id]) };
        let (writer, first) = (self.writer, constants[0]);
        let is_fixed = constants.iter().all(|it| is_identical(it, first));
        if is_fixed && (first.numel() <= FEW || first.is_opaque()) {
            return Ok(writer.constant(first));
        }
        // One that is fixed may still repeat itself, as a trace makes of `zeros`.
        let stretch =
            Stretch::fit(&constants, &mut self.measures).ok_or_else(|| writer.origin.get().refusal(UNFITTED))?;
        Ok(self.stretched(&stretch, first))
    }

    fn stretched(&self, Stretch { contents, shape }: &Stretch, largest: &Tensor) -> Value<'w> {
        let (writer, dtype) = (self.writer, largest.dtype());
        let (mut value, held) = match contents {
            Contents::Table(table) => (writer.constant(table), table.shape()),
            Contents::Numbers(spec, numbers) => {
                let vector = joined(&Vec::from_iter(numbers.iter().map(|it| self.number(it).cast(dtype))));
                (if spec.rank() == 1 { vector } else { vector.reshape(spec.shape()) }, spec.shape())
            }
        };
        let differs = |axis: &usize| shape[*axis] != Formula::Number(held[*axis] as i64);
        let (repeated, cut): (Vec<_>, Vec<_>) = (0..held.len()).filter(differs).partition(|&axis| held[axis] == 1);
        let sizes = |axes: &[usize]| joined(&Vec::from_iter(axes.iter().map(|&axis| self.formula(&shape[axis]))));
        if !cut.is_empty() {
            value = value.op("Slice", &[writer.ints(&vec![0; cut.len()]), sizes(&cut), writer.ints(&ints(&cut))]);
        }
        if !repeated.is_empty() {
            value = value.wide().op("Expand", &[sizes(&Vec::from_iter(0..held.len()))]).cast(dtype);
        }
        value
    }

    fn number(&self, number: &Number) -> Value<'w> {
        match number {
            Number::Whole(formula) => self.formula(formula),
            Number::Power { factor, base, exponent } => {
                let base = self.formula(base).cast(DType::F64);
                base.op("Pow", &[base.number(*exponent)]) * *factor
            }
        }
    }

    fn formula(&self, formula: &Formula) -> Value<'w> {
        let (operator, operands) = match formula {
            Formula::Number(number) => return self.writer.ints(&[*number]),
            Formula::Measure(index) => return self.sizes[*index],
            Formula::Of(operator, operands) => (operator, operands),
        };
        let op = match operator {
            Operator::Add => "Add",
            Operator::Mul => "Mul",
            Operator::Div => "Div",
            Operator::Min => "Min",
            Operator::Max => "Max",
        };
        self.formula(&operands[0]).op(op, &[self.formula(&operands[1])])
    }
}

fn joined<'w>(vectors: &[Value<'w>]) -> Value<'w> {
    if vectors.len() == 1 { vectors[0] } else { vectors[0].with("Concat", &vectors[1..], vec![("axis", Int(0))]) }
}
