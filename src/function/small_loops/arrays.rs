//! Where the elements of a tensor are while a register program runs.

use std::rc::Rc;

use crate::kernels::registers::{Builder, Format, Register};
use crate::tensor::{DType, Spec, Tensor, layout};

/// The most elements of one tensor that may be in registers.
pub(super) const MOST_ELEMENTS: usize = 256;

#[derive(Clone)]
pub(super) struct Array {
    pub(super) spec: Spec,
    pub(super) place: Place,
}

#[derive(Clone)]
pub(super) enum Place {
    /// One for each element, in row-major order.
    Registers(Rc<[Register]>),
    Constant(Tensor),
    /// In row-major order, from this address.
    Memory(Register),
    /// In rows that are each contiguous, so many bytes apart. Only a scan reads them.
    Rows {
        start: Register,
        stride: Register,
    },
    /// The numbers up to this count, whatever the spec says. Only a scan reads them.
    Steps(Register),
    /// It is the handle of the variable with this number.
    Variable(usize),
}

/// `None` for a dtype that register programs do not compute in.
pub(super) fn format_of(dtype: DType) -> Option<Format> {
    match dtype {
        DType::F64 => Some(Format::F64),
        DType::F32 => Some(Format::F32),
        DType::I64 => Some(Format::I64),
        DType::I32 => Some(Format::I32),
        DType::U8 | DType::Bool => Some(Format::U8),
        _ => None,
    }
}

impl Array {
    pub(super) fn new(spec: &Spec, place: Place) -> Self {
        Self { spec: spec.clone(), place }
    }

    pub(super) fn of_registers(spec: &Spec, registers: &[Register]) -> Self {
        assert_eq!(registers.len(), spec.numel());
        Self::new(spec, Place::Registers(registers.into()))
    }

    /// The element at a position in row-major order.
    pub(super) fn element(&self, code: &mut Builder, position: usize) -> Option<Register> {
        assert!(position < self.spec.numel());
        let (format, size) = (format_of(self.spec.dtype())?, self.spec.dtype().size());
        match &self.place {
            Place::Registers(registers) => Some(registers[position]),
            Place::Constant(tensor) => {
                let (mut rest, mut offset) = (position, 0);
                for (&len, &stride) in tensor.shape().iter().zip(tensor.strides()).rev() {
                    (rest, offset) = (rest / len, offset + (rest % len) as isize * stride);
                }
                // SAFETY: the position is within the tensor, which is in main memory.
                Some(
                    code.constant(format.kind(), unsafe {
                        format.load(tensor.as_ptr().offset(offset * size as isize))
                    }),
                )
            }
            Place::Memory(address) => Some(code.load(format, *address, i32::try_from(position * size).ok()? as u32)),
            Place::Rows { .. } | Place::Steps(_) | Place::Variable(_) => None,
        }
    }

    pub(super) fn elements_at(&self, code: &mut Builder, positions: &[usize]) -> Option<Vec<Register>> {
        positions.iter().map(|&position| self.element(code, position)).collect()
    }

    /// `None` if they are too many.
    pub(super) fn elements(&self, code: &mut Builder) -> Option<Vec<Register>> {
        let count = Some(self.spec.numel()).filter(|&count| count <= MOST_ELEMENTS)?;
        (0..count).map(|position| self.element(code, position)).collect()
    }

    /// Writes the elements from an address, in row-major order.
    pub(super) fn store(&self, code: &mut Builder, address: Register) -> Option<()> {
        let (format, size) = (format_of(self.spec.dtype())?, self.spec.dtype().size());
        for (position, element) in self.elements(code)?.into_iter().enumerate() {
            code.store(format, address, (position * size) as u32, element);
        }
        Some(())
    }
}

/// The positions that a view with this shape, strides and start shows, in row-major order.
pub(super) fn positions(shape: &[usize], strides: &[isize], start: usize) -> Vec<usize> {
    let mut positions = if shape.contains(&0) { Vec::new() } else { vec![start] };
    for (&len, &stride) in shape.iter().zip(strides) {
        let along =
            |&first: &usize| (0..len as isize).map(move |step| first.wrapping_add_signed(step.wrapping_mul(stride)));
        positions = positions.iter().flat_map(along).collect();
    }
    positions
}

/// The positions along some axes of a row-major tensor, taken in this order, at the start of the others.
pub(super) fn positions_along(shape: &[usize], axes: &[usize]) -> Vec<usize> {
    let strides = layout::row_major(shape);
    let (sizes, strides): (Vec<_>, Vec<_>) = axes.iter().map(|&axis| (shape[axis], strides[axis])).unzip();
    positions(&sizes, &strides, 0)
}

/// The same, along all axes but these.
pub(super) fn positions_across(shape: &[usize], axes: &[usize]) -> Vec<usize> {
    positions_along(shape, &Vec::from_iter((0..shape.len()).filter(|axis| !axes.contains(axis))))
}

/// For each element of `target`, the position of the one that is broadcast to it.
pub(super) fn broadcast_positions(shape: &[usize], target: &[usize]) -> Vec<usize> {
    positions(target, &layout::broadcast_strides(shape, &layout::row_major(shape), target), 0)
}

pub(super) fn shifted(positions: &[usize], by: usize) -> Vec<usize> {
    positions.iter().map(|position| position + by).collect()
}

/// The tensor, or a copy if it is not contiguous past its first axis; and the bytes from each row to the next.
pub(super) fn in_rows(tensor: &Tensor) -> Option<(Tensor, i64)> {
    let has_rows = layout::is_dense_in(&tensor.shape()[1..], &tensor.strides()[1..], 0..tensor.rank() - 1);
    let tensor = if has_rows { tensor.clone() } else { tensor.copied().ok()? };
    let stride = tensor.strides()[0] as i64 * tensor.dtype().size() as i64;
    Some((tensor, stride))
}

pub(super) fn address_of(pointer: *const u8) -> u64 {
    pointer.expose_provenance() as u64
}
