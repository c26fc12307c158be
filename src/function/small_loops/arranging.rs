//! The primitives that move elements. Unless an index depends on data, they only rename registers.

use super::arrays::{Array, Place, broadcast_positions, format_of, positions, positions_along};
use super::lowering::{Lowering, MOST_REGISTERS};
use crate::eager::{Comparison, Primitive};
use crate::kernels::registers::{Operation, Register};
use crate::tensor::{Spec, layout};

/// An element that an index chooses: the one at `first + index * stride`.
struct Choice {
    first: usize,
    index: Register,
}

impl Lowering {
    pub(super) fn viewed(&mut self, primitive: &Primitive, x: &Array, spec: &Spec) -> Option<Vec<Register>> {
        let (shape, mut strides) = (x.spec.shape(), layout::row_major(x.spec.shape()));
        let shown = match primitive {
            _ if spec.numel() == 0 => Vec::new(),
            Primitive::Broadcast => broadcast_positions(shape, spec.shape()),
            Primitive::Permute { axes } => positions_along(shape, axes),
            Primitive::Reverse { axes } => {
                let start = axes.iter().map(|&axis| (shape[axis] - 1) * strides[axis] as usize).sum();
                axes.iter().for_each(|&axis| strides[axis] *= -1);
                positions(shape, &strides, start)
            }
            Primitive::Slice { starts, steps } => block(shape, spec.shape(), starts, steps),
            _ => return None,
        };
        x.elements_at(&mut self.code, &shown)
    }

    pub(super) fn assembled(&mut self, primitive: &Primitive, inputs: &[Array], spec: &Spec) -> Option<Vec<Register>> {
        let (mut elements, adjacent) = (vec![Register::default(); spec.numel()], vec![1; spec.rank()]);
        let mut parts = Vec::new();
        match primitive {
            Primitive::UpdateSlice { starts } => {
                elements = inputs[0].elements(&mut self.code)?;
                parts.push((&inputs[1], starts.clone(), adjacent));
            }
            Primitive::Pad { before, between, .. } => {
                elements.fill(inputs[1].element(&mut self.code, 0)?);
                parts.push((&inputs[0], before.clone(), between.iter().map(|gap| gap + 1).collect()));
            }
            Primitive::Concat { axis } => {
                let mut starts = vec![0; spec.rank()];
                for input in inputs {
                    parts.push((input, starts.clone(), adjacent.clone()));
                    starts[*axis] += input.spec.shape()[*axis];
                }
            }
            _ => return None,
        }
        for (part, starts, steps) in parts {
            let places = block(spec.shape(), part.spec.shape(), &starts, &steps);
            places.into_iter().zip(part.elements(&mut self.code)?).for_each(|(at, element)| elements[at] = element);
        }
        Some(elements)
    }

    pub(super) fn indexed(&mut self, primitive: &Primitive, inputs: &[Array]) -> Option<Vec<Register>> {
        use Primitive::{Gather, ScatterAdd, Take, TakeAdd};
        let (&(Take { axis } | TakeAdd { axis } | Gather { axis } | ScatterAdd { axis }), [x, indices, ..]) =
            (primitive, inputs)
        else {
            return None;
        };
        let (shape, is_take) = (x.spec.shape(), matches!(primitive, Take { .. } | TakeAdd { .. }));
        let (outer, len, stride) = (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product());
        let each = if is_take { indices.spec.numel() } else { indices.spec.shape()[axis] };
        if each.saturating_mul(outer).saturating_mul(stride) > MOST_REGISTERS {
            return None;
        }
        let (indices, mut choices) = (indices.elements(&mut self.code)?, Vec::new());
        let indices = Vec::from_iter(indices.into_iter().map(|index| self.clamped(index, len)));
        for at in 0..outer * each * stride {
            let index = indices[if is_take { at / stride % each } else { at }];
            choices.push(Choice { first: at / stride / each * len * stride + at % stride, index });
        }
        match inputs.get(2) {
            None => self.chosen(x, &choices, [len, stride]),
            Some(values) => self.added_at(x, &choices, [len, stride], values),
        }
    }

    fn chosen(&mut self, x: &Array, choices: &[Choice], [len, stride]: [usize; 2]) -> Option<Vec<Register>> {
        let (format, size) = (format_of(x.spec.dtype())?, x.spec.dtype().size());
        let (mut address, mut elements) = (None, Vec::new());
        for &Choice { first, index } in choices {
            elements.push(if let Some(index) = self.code.bits_of(index) {
                x.element(&mut self.code, first + index as usize * stride)?
            } else if let (Place::Registers(registers), ..=4) = (&x.place, len) {
                (1..len).fold(registers[first], |so_far, at| {
                    let is_here = self.compare_to(Comparison::Equal, index, at as f64);
                    self.select(is_here, registers[first + at * stride], so_far)
                })
            } else {
                address = address.or_else(|| self.in_memory(x));
                let step = self.code.integer((stride * size) as i64);
                let row = self.code.compute(Operation::MulAdd, &[index, step, address?]);
                self.code.load(format, row, i32::try_from(first * size).ok()? as u32)
            });
        }
        Some(elements)
    }

    fn added_at(
        &mut self,
        x: &Array,
        choices: &[Choice],
        [len, stride]: [usize; 2],
        values: &Array,
    ) -> Option<Vec<Register>> {
        let (mut elements, values) = (x.elements(&mut self.code)?, values.elements(&mut self.code)?);
        for (&Choice { first, index }, value) in choices.iter().zip(values) {
            for at in self.code.bits_of(index).map_or(0..len, |index| index as usize..index as usize + 1) {
                let element = &mut elements[first + at * stride];
                let (is_here, sum) = (self.compare_to(Comparison::Equal, index, at as f64), self.add(*element, value));
                let sum = self.wrapped(sum, x.spec.dtype());
                *element = self.select(is_here, sum, *element);
            }
        }
        Some(elements)
    }

    /// The nearest index that is in range. No load may rely on a check, since it may be done before that.
    fn clamped(&mut self, index: Register, len: usize) -> Register {
        let [first, last] = [0, len as i64 - 1].map(|bound| self.code.integer(bound));
        let raised = self.extreme(true, index, first);
        self.extreme(false, raised, last)
    }
}

/// The positions, within a row-major tensor, of a block whose elements are evenly spaced along each axis.
fn block(shape: &[usize], sizes: &[usize], starts: &[usize], steps: &[usize]) -> Vec<usize> {
    let strides = layout::row_major(shape);
    let start = starts.iter().zip(&strides).map(|(&start, &stride)| start * stride as usize).sum();
    let strides = strides.iter().zip(steps).map(|(&stride, &step)| stride.wrapping_mul(step as isize));
    positions(sizes, &Vec::from_iter(strides), start)
}
