//! Printing, in NumPy's manner.

use std::fmt;

use super::node::Storage;
use super::{DType, Tensor, with_element};

/// Larger tensors show only the ends of each axis.
const MOST_ELEMENTS_IN_FULL: usize = 1000;
const EDGE_ITEMS: usize = 3;
const LINE_WIDTH: usize = 75;

/// Prints aligned rows, with `...` for the middle of a large tensor. A precision, as in `{:.2}`, applies to floats.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Storage::Opaque(handle) = &self.body().storage {
            return match handle.summary(self).ok_or_else(|| handle.fetch(self)) {
                Ok(summary) => f.write_str(&summary),
                Err(Ok(values)) => fmt::Display::fmt(&values, f),
                Err(Err(error)) => write!(f, "<{error}>"),
            };
        }
        if self.numel() == 0 {
            return f.write_str("[]");
        }
        let shortened = self.numel() > MOST_ELEMENTS_IN_FULL;
        let axes: Vec<_> = self.shape().iter().map(|&size| shown_indices(size, shortened)).collect();
        let cells = cells(self, &axes, f.precision());
        let width = cells.iter().map(String::len).max().unwrap_or(0);
        write_nested(f, &axes, 0, &mut cells.iter(), width)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shape, dtype, device) = (self.shape(), self.dtype(), self.device_name());
        write!(
            f,
            "Tensor(shape={shape:?}, dtype={dtype}, device={device},{}",
            if shape.len() > 1 { '\n' } else { ' ' }
        )?;
        fmt::Display::fmt(self, f)?;
        f.write_str(")")
    }
}

/// `None` stands for those left out.
fn shown_indices(size: usize, shortened: bool) -> Vec<Option<usize>> {
    if shortened && size > 2 * EDGE_ITEMS {
        (0..EDGE_ITEMS).map(Some).chain([None]).chain((size - EDGE_ITEMS..size).map(Some)).collect()
    } else {
        (0..size).map(Some).collect()
    }
}

/// The text of each element that is shown, in row-major order.
fn cells(tensor: &Tensor, axes: &[Vec<Option<usize>>], precision: Option<usize>) -> Vec<String> {
    let offsets = axes.iter().zip(tensor.strides()).fold(vec![0], |offsets, (indices, &stride)| {
        offsets.iter().flat_map(|base| indices.iter().flatten().map(move |&i| base + i as isize * stride)).collect()
    });
    let elements = offsets.into_iter().map(|offset| tensor.view(&[], Default::default(), offset));
    if tensor.dtype().is_differentiable() {
        let values: Vec<f64> = elements.flat_map(|element| element.to_f64s()).collect();
        let cells = float_cells(&values, precision, if tensor.dtype().part() == DType::F64 { 8 } else { 4 });
        let joined = |z: &[String]| format!("{}{}{}i", z[0], if z[1].starts_with('-') { "" } else { "+" }, z[1]);
        if tensor.dtype().is_complex() { cells.chunks(2).map(joined).collect() } else { cells }
    } else {
        elements.map(|element| with_element!(tensor.dtype(), T => format!("{:?}", element.item::<T>()))).collect()
    }
}

/// All in one notation, with as few decimals as show every value to `most_decimals`.
fn float_cells(values: &[f64], precision: Option<usize>, most_decimals: usize) -> Vec<String> {
    let sizes = || values.iter().filter(|value| value.is_finite() && **value != 0.0).map(|value| value.abs());
    let scientific = precision.is_none() && sizes().any(|size| !(1e-4..1e8).contains(&size));
    let text = |value: f64, decimals: usize| match scientific {
        true => format!("{value:.decimals$e}"),
        false => format!("{value:.decimals$}"),
    };
    let needed = |size| {
        let text = text(size, most_decimals);
        text.split(['.', 'e']).nth(1).map_or(0, |fraction| fraction.trim_end_matches('0').len())
    };
    let decimals = precision.unwrap_or_else(|| sizes().map(needed).fold(1, usize::max));
    values.iter().map(|&value| text(value, decimals)).collect()
}

fn write_nested(
    f: &mut fmt::Formatter<'_>,
    axes: &[Vec<Option<usize>>],
    depth: usize,
    cells: &mut std::slice::Iter<'_, String>,
    width: usize,
) -> fmt::Result {
    let Some(indices) = axes.get(depth) else {
        return write!(f, "{:>width$}", cells.next().map_or("", String::as_str));
    };
    let (indent, inner_axes) = (depth + 1, axes.len() - depth - 1);
    let cells_in_a_line = (LINE_WIDTH.saturating_sub(indent) / (width + 1)).max(1);
    f.write_str("[")?;
    for (position, index) in indices.iter().enumerate() {
        match position {
            0 => {}
            _ if inner_axes == 0 && position % cells_in_a_line != 0 => f.write_str(" ")?,
            _ => write!(f, "{}{:indent$}", "\n".repeat(inner_axes.max(1)), "")?,
        }
        match index {
            Some(_) => write_nested(f, axes, depth + 1, cells, width)?,
            None => f.write_str("...")?,
        }
    }
    f.write_str("]")
}
