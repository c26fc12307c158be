//! Elimination on small matrices of f64s, each a list of rows.

use super::arrays::Array;
use super::lowering::Lowering;
use crate::eager::{Comparison, Primitive};
use crate::kernels::registers::{Kind, Operation, Register};

type Matrix = Vec<Vec<Register>>;

impl Lowering {
    /// The elements of each result.
    pub(super) fn for_each_matrix(&mut self, primitive: &Primitive, inputs: &[Array]) -> Option<Vec<Vec<Register>>> {
        let batches = inputs.iter().map(|input| self.matrices(input)).collect::<Option<Vec<_>>>()?;
        let mut results = vec![Vec::new(); 3];
        for (at, a) in batches[0].iter().enumerate() {
            let parts = match primitive {
                Primitive::Cholesky => vec![self.cholesky(a).concat()],
                Primitive::SolveTriangular { upper } => {
                    vec![self.substituted(a, batches[1][at].clone(), *upper).concat()]
                }
                Primitive::Lu => self.lu(a.clone()).into(),
                _ => return None,
            };
            results.iter_mut().zip(parts).for_each(|(result, part)| result.extend(part));
        }
        Some(results)
    }

    fn matrices(&mut self, x: &Array) -> Option<Vec<Matrix>> {
        let &[.., height @ (1..), width @ (1..)] = x.spec.shape() else { return None };
        let rows = |matrix: &[Register]| matrix.chunks(width).map(<[Register]>::to_vec).collect();
        Some(x.elements(&mut self.code)?.chunks(height * width).map(rows).collect())
    }

    fn cholesky(&mut self, a: &Matrix) -> Matrix {
        let mut factor = vec![vec![self.code.number(Kind::F64, 0.0); a.len()]; a.len()];
        for (i, j) in (0..a.len()).flat_map(|i| (0..=i).map(move |j| (i, j))) {
            let rest = (0..j).fold(a[i][j], |rest, k| self.less_product(rest, factor[i][k], factor[j][k]));
            factor[i][j] = match i == j {
                true => self.code.compute(Operation::SqrtF64, &[rest]),
                false => self.code.compute(Operation::DivF64, &[rest, factor[j][j]]),
            };
        }
        factor
    }

    fn substituted(&mut self, a: &Matrix, mut x: Matrix, is_upper: bool) -> Matrix {
        let n = a.len();
        for i in (0..n).map(|step| if is_upper { n - 1 - step } else { step }) {
            for column in 0..x[i].len() {
                let solved = if is_upper { i + 1..n } else { 0..i };
                let rest = solved.fold(x[i][column], |rest, j| self.less_product(rest, a[i][j], x[j][column]));
                x[i][column] = self.code.compute(Operation::DivF64, &[rest, a[i][i]]);
            }
        }
        x
    }

    /// The factors, the order of the rows, and the sign of that.
    fn lu(&mut self, mut a: Matrix) -> [Vec<Register>; 3] {
        let (n, mut sign) = (a.len(), self.code.number(Kind::F64, 1.0));
        // Each row takes its number with it.
        a.iter_mut().zip(0..).for_each(|(row, number)| row.push(self.code.integer(number)));
        for k in 0..n {
            let sizes = Vec::from_iter(a[k..].iter().map(|row| self.abs(row[k])));
            let best = self.extreme_position(true, &sizes);
            let (stays, opposite) =
                (self.compare_to(Comparison::Equal, best, 0.0), self.code.compute(Operation::NegF64, &[sign]));
            sign = self.select(stays, sign, opposite);

            let (pivot, below) = a[k..].split_first_mut().expect("row k is there");
            for (row, distance) in below.iter_mut().zip(1..) {
                let is_best = self.compare_to(Comparison::Equal, best, distance.into());
                for (x, y) in pivot.iter_mut().zip(row) {
                    (*x, *y) = (self.select(is_best, *y, *x), self.select(is_best, *x, *y));
                }
            }
            let is_zero = self.compare_to(Comparison::Equal, pivot[k], 0.0);
            for row in below {
                let ratio = self.code.compute(Operation::DivF64, &[row[k], pivot[k]]);
                row[k] = self.select(is_zero, row[k], ratio);
                for j in k + 1..n {
                    let reduced = self.less_product(row[j], ratio, pivot[j]);
                    row[j] = self.select(is_zero, row[j], reduced);
                }
            }
        }
        let order = a.iter_mut().filter_map(Vec::pop).collect();
        [a.concat(), order, vec![sign]]
    }

    fn less_product(&mut self, total: Register, x: Register, y: Register) -> Register {
        let product = self.mul(x, y);
        self.sub(total, product)
    }
}
