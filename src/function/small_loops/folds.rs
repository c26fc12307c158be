//! The primitives that combine many elements: reductions, running totals and products of matrices.
//!
//! Where a sum or a product overflows on the way, its kernel computes it again with more care. A register program
//! gives up on that run, and so leaves it to the kernel.

use super::arrays::{Array, format_of, positions_across, positions_along, shifted};
use super::lowering::{Lowering, MOST_REGISTERS, Written};
use crate::eager::{Comparison, Reducer};
use crate::kernels::registers::{Kind, Operation, Register};
use crate::tensor::DType;

/// The most elements of an operand. Each is loaded into a register of its own.
const MOST_TERMS: usize = 1024;

impl Lowering {
    pub(super) fn reduced(&mut self, reducer: Reducer, axes: &[usize], x: &Array) -> Option<Vec<Register>> {
        let (dtype, mut results) = (x.spec.dtype(), Vec::new());
        for terms in self.lines(x, axes)? {
            let result = self.combined(reducer, &terms, dtype)?;
            match reducer {
                _ if !dtype.is_float() => {}
                Reducer::Sum if self.written == Written::Compound => self.require_finite(result),
                // The sum of two overflows only if it must, but it may be on its way to a mean.
                Reducer::Sum if terms.len() > 1 + usize::from(self.written == Written::AsIs) => {
                    self.require_no_overflow(result, &terms);
                }
                Reducer::Product if terms.len() > 2 => self.require_in_range(result, &terms),
                _ => {}
            }
            results.push(result);
        }
        Some(results)
    }

    pub(super) fn cumulated(&mut self, reducer: Reducer, axis: usize, x: &Array) -> Option<Vec<Register>> {
        let (mut elements, line) = (x.elements(&mut self.code)?, positions_along(x.spec.shape(), &[axis]));
        for start in positions_across(x.spec.shape(), &[axis]) {
            for pair in shifted(&line, start).windows(2) {
                let total = self.step(reducer, elements[pair[0]], elements[pair[1]]);
                elements[pair[1]] = self.wrapped(total, x.spec.dtype());
            }
        }
        Some(elements)
    }

    pub(super) fn extreme_positions(&mut self, is_largest: bool, axis: usize, x: &Array) -> Option<Vec<Register>> {
        Some(self.lines(x, &[axis])?.iter().map(|line| self.extreme_position(is_largest, line)).collect())
    }

    /// That of the first NaN, or else of the first of equals.
    pub(super) fn extreme_position(&mut self, is_largest: bool, line: &[Register]) -> Register {
        let (mut position, mut best) = (self.code.integer(line.len() as i64 - 1), line[line.len() - 1]);
        for (at, &element) in line.iter().enumerate().rev().skip(1) {
            let comparison = if is_largest { Comparison::GreaterEqual } else { Comparison::LessEqual };
            let (is_as_good, is_nan) = (self.compare(comparison, element, best), self.is_nan(element));
            let (wins, at) = (self.or(is_as_good, is_nan), self.code.integer(at as i64));
            (position, best) = (self.select(wins, at, position), self.select(wins, element, best));
        }
        position
    }

    pub(super) fn contracted(
        &mut self,
        batch: &[Vec<usize>; 2],
        summed: &[Vec<usize>; 2],
        inputs: &[Array],
    ) -> Option<Vec<Register>> {
        if inputs.iter().any(|input| input.spec.numel() > MOST_TERMS) {
            return None;
        }
        let (shapes, dtype) = ([0, 1].map(|side| inputs[side].spec.shape()), inputs[0].spec.dtype());
        let along = |axes: &[Vec<usize>; 2]| [0, 1].map(|side| positions_along(shapes[side], &axes[side]));
        let [rows, columns] =
            [0, 1].map(|side| positions_across(shapes[side], &[&batch[side][..], &summed[side]].concat()));
        let ([left_starts, right_starts], [left_line, right_line], mut results) =
            (along(batch), along(summed), Vec::new());
        if left_starts.len() * rows.len() * columns.len() * left_line.len() > MOST_REGISTERS {
            return None;
        }
        for (left_start, right_start) in left_starts.into_iter().zip(right_starts) {
            for (row, column) in rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column))) {
                let left = inputs[0].elements_at(&mut self.code, &shifted(&left_line, left_start + row))?;
                let right = inputs[1].elements_at(&mut self.code, &shifted(&right_line, right_start + column))?;
                let terms = Vec::from_iter(left.into_iter().zip(right).map(|(x, y)| self.mul(x, y)));
                let sum = self.combined(Reducer::Sum, &terms, dtype)?;
                if dtype.is_float() && self.written == Written::Compound {
                    self.require_finite(sum);
                }
                results.push(sum);
            }
        }
        Some(results)
    }

    /// For each place along the other axes, the elements along these.
    fn lines(&mut self, x: &Array, axes: &[usize]) -> Option<Vec<Vec<Register>>> {
        let line = (x.spec.numel() <= MOST_TERMS).then(|| positions_along(x.spec.shape(), axes))?;
        let starts = positions_across(x.spec.shape(), axes);
        starts.into_iter().map(|start| x.elements_at(&mut self.code, &shifted(&line, start))).collect()
    }

    /// In a tree, whose steps need not wait for each other.
    fn combined(&mut self, reducer: Reducer, terms: &[Register], dtype: DType) -> Option<Register> {
        let (kind, mut terms) = (format_of(dtype)?.kind(), terms.to_vec());
        match reducer {
            // A sum of -0s is 0.
            Reducer::Sum => terms.insert(0, self.code.number(kind, 0.0)),
            Reducer::Product => terms.insert(0, self.code.number(kind, 1.0)),
            Reducer::Max | Reducer::Min => {}
        }
        while terms.len() > 1 {
            let joined = |pair: &[Register]| if let [x, y] = *pair { self.step(reducer, x, y) } else { pair[0] };
            terms = terms.chunks(2).map(joined).collect();
        }
        Some(self.wrapped(terms[0], dtype))
    }

    fn step(&mut self, reducer: Reducer, x: Register, y: Register) -> Register {
        match reducer {
            Reducer::Sum => self.add(x, y),
            Reducer::Product => self.mul(x, y),
            Reducer::Max | Reducer::Min => self.extreme(reducer == Reducer::Max, x, y),
        }
    }

    fn is_finite(&mut self, x: Register) -> Register {
        let size = self.abs(x);
        self.compare_to(Comparison::Less, size, f64::INFINITY)
    }

    fn require_finite(&mut self, x: Register) {
        let is_finite = self.is_finite(x);
        self.code.require(is_finite);
    }

    /// A sum that is not finite must owe that to one of its terms.
    fn require_no_overflow(&mut self, sum: Register, terms: &[Register]) {
        let is_finite = self.is_finite(sum);
        self.require_either(is_finite, terms, &|it, term| {
            let (is_nan, is_the_sum) = (it.is_nan(term), it.compare(Comparison::Equal, term, sum));
            it.or(is_nan, is_the_sum)
        });
    }

    /// A product that is not a normal number must be the 0 that one of its terms is.
    fn require_in_range(&mut self, product: Register, terms: &[Register]) {
        self.require_finite(product);
        let least = if self.code.kind_of(product) == Kind::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        let size = self.abs(product);
        let is_normal = self.compare_to(Comparison::GreaterEqual, size, least);
        self.require_either(is_normal, terms, &|it, term| it.compare_to(Comparison::Equal, term, 0.0));
    }

    fn require_either(
        &mut self,
        usual: Register,
        terms: &[Register],
        excuses: &dyn Fn(&mut Self, Register) -> Register,
    ) {
        if self.code.bits_of(usual) == Some(1) {
            return;
        }
        self.code.open();
        let is_excused = terms.iter().fold(self.code.integer(0), |so_far, &term| {
            let excuse = excuses(self, term);
            self.code.compute(Operation::Or, &[so_far, excuse])
        });
        self.code.require(is_excused);
        let block = self.code.close();
        self.code.rarely_unless(usual, block);
    }
}
