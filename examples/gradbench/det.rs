//! A determinant by expansion in minors: a recursion over scalars, in reverse mode.

use gradtape::scalar::{Float, grad};
use serde_json::Value;

use crate::protocol::{Answer, Result, field, plain, timed, unknown};

/// The determinant of the last `rows` of a matrix, in the columns whose bits are set.
fn minor<T: Float>(rows: &[T], width: usize, columns: u32) -> T {
    let (row, below) = rows.split_at(width);
    let (mut sum, mut remaining, mut is_even) = (T::zero(), columns, true);
    while remaining != 0 {
        let column = remaining.trailing_zeros();
        let others = columns & !(1 << column);
        let cofactor =
            if below.len() == width { below[others.trailing_zeros() as usize] } else { minor(below, width, others) };
        let term = row[column as usize] * cofactor;
        sum = if is_even { sum + term } else { sum - term };
        (remaining, is_even) = (remaining & (remaining - 1), !is_even);
    }
    sum
}

fn determinant<T: Float>(matrix: &[T], width: usize) -> T {
    if width == 1 { matrix[0] } else { minor(matrix, width, (1 << width) - 1) }
}

pub fn evaluate(function: &str, input: &Value) -> Result<Answer> {
    let (matrix, width): (Vec<f64>, usize) = (field!(input, "A"), field!(input, "ell"));
    if !(1..=12).contains(&width) || matrix.len() != width * width {
        return Err("`ell` must be from 1 to 12, and `A` must have `ell` squared elements".into());
    }
    match function {
        "primal" => timed(input, || determinant(&matrix, width), plain),
        "gradient" => timed(input, || grad(&matrix, |matrix| determinant(matrix, width)), plain),
        _ => unknown(function),
    }
}
