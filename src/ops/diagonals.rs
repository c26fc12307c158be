//! Diagonals and triangles of the matrices in the last two axes.
//!
//! An `offset` of 0 names the main diagonal, and a positive one a diagonal above it.

use super::or_refuse;
use crate::eager::facts::{AxisMap, Linearity, View};
use crate::eager::{AttrType, Attrs, Call, Op, attrs, define_ops, run};
use crate::error::{Result, ensure, error};
use crate::tensor::layout::Strides;
use crate::tensor::{Spec, Tensor};

define_ops!(
    pub(crate) static DIAGONAL: Op = Op::new("Diagonal", 1..=1, infer_diagonal, diagonal)
        .with_attrs(&[("offset", AttrType::Int)])
        .with_axes(AxisMap::Leading(2))
        .linear(Linearity::Joint)
        .with_view(View::STRIDED)
        .with_decomposition(decompose_diagonal)
        .with_defaults(|| attrs!(offset = 0));

    /// Zeros of a `shape`, with the input where `Diagonal` would read it.
    pub(crate) static DIAG_EMBED: Op = Op::new("DiagEmbed", 1..=1, infer_embed, embed)
        .with_attrs(&[("offset", AttrType::Int), ("shape", AttrType::Shape)])
        .with_axes(AxisMap::Leading(1))
        .with_shape_in("shape")
        .linear(Linearity::Joint)
        .only_copying()
        .with_decomposition(decompose_embed)
        .with_defaults(|| attrs!(offset = 0));
);

impl Tensor {
    /// A view of one diagonal of each matrix in the last two axes: the main one for an `offset` of 0, and one above it
    /// for a positive `offset`.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let x = Tensor::new([[1, 2], [3, 4]]);
    /// assert_eq!(x.diagonal(0).diag_embed(0), Tensor::new([[1, 0], [0, 4]]));
    /// assert_eq!(x.tril(0), Tensor::new([[1, 0], [3, 4]]));
    /// ```
    #[track_caller]
    pub fn diagonal(&self, offset: isize) -> Tensor {
        run(&DIAGONAL, [self.into()], attrs!(offset = offset))
    }

    /// Square matrices that have the last axis as a [`diagonal`](Self::diagonal), and zeros elsewhere.
    #[track_caller]
    pub fn diag_embed(&self, offset: isize) -> Tensor {
        let last = self.axis_for("DiagEmbed", -1);
        let size = self.shape()[last].saturating_add(offset.unsigned_abs());
        let shape = [&self.shape()[..last], &[size, size]].concat();
        run(&DIAG_EMBED, [self.into()], attrs!(offset = offset, shape = shape))
    }

    /// Each matrix with zeros above a [`diagonal`](Self::diagonal).
    #[track_caller]
    pub fn tril(&self, offset: isize) -> Tensor {
        let [row, column] = self.row_and_column("Tril", offset);
        column.le(row).select(self, 0)
    }

    /// Each matrix with zeros below a [`diagonal`](Self::diagonal).
    #[track_caller]
    pub fn triu(&self, offset: isize) -> Tensor {
        let [row, column] = self.row_and_column("Triu", offset);
        column.ge(row).select(self, 0)
    }

    /// Positions that broadcast to a matrix, and are equal on one of its diagonals.
    #[track_caller]
    fn row_and_column(&self, name: &str, offset: isize) -> [Tensor; 2] {
        let (_, &[rows, columns]) = or_refuse(name, &[self], matrices(self.shape()));
        // Far past any corner, but not so far that the sum wraps.
        let offset = (offset as i64).clamp(i64::MIN / 2, i64::MAX / 2);
        [(self.positions(rows) + offset).unsqueeze(1), self.positions(columns)]
    }
}

fn matrices(shape: &[usize]) -> Result<(&[usize], &[usize; 2])> {
    shape.split_last_chunk().ok_or_else(|| error!(InvalidArgument, "it needs at least two axes"))
}

/// The row and column at which a diagonal starts, or the matrix's end.
fn corner(offset: i64, [rows, columns]: [usize; 2]) -> [usize; 2] {
    [rows.min(offset.min(0).unsigned_abs() as usize), columns.min(offset.max(0) as usize)]
}

fn infer_diagonal(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (batch, &[rows, columns]) = matrices(inputs[0].shape())?;
    let [row, column] = corner(attrs.int("offset"), [rows, columns]);
    Ok(vec![inputs[0].with_shape([batch, &[(rows - row).min(columns - column)]].concat())])
}

/// The strides and offset of a diagonal within a tensor.
fn place(x: &Tensor, attrs: &Attrs) -> Result<(Strides, isize)> {
    let [row, column] = corner(attrs.int("offset"), *matrices(x.shape())?.1);
    let (batch, &[down, across]) = x.strides().split_last_chunk().expect("there is a stride for each axis");
    Ok((batch.iter().copied().chain([down + across]).collect(), row as isize * down + column as isize * across))
}

fn diagonal(call: &mut Call) -> Result<Vec<Tensor>> {
    let (strides, offset) = place(call.input(0), call.attrs)?;
    Ok(vec![call.input(0).view(call.outputs[0].shape(), strides, offset)])
}

fn infer_embed(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let whole = inputs[0].with_shape(attrs.shape("shape"));
    let diagonal = infer_diagonal(&[&whole], attrs)?.remove(0);
    ensure!(diagonal == *inputs[0], "that diagonal of {whole} is {diagonal}");
    Ok(vec![whole])
}

fn embed(call: &mut Call) -> Result<Vec<Tensor>> {
    let mut out = Tensor::repeated(0.0, &call.outputs[0]).copied()?;
    let (strides, offset) = place(&out, call.attrs)?;
    out.write_view(call.input(0).shape(), strides, offset, call.input(0), None);
    Ok(vec![out])
}

/// A shape with each matrix as one row, and the start and step of a diagonal within that.
fn flattened(shape: &[usize], attrs: &Attrs) -> Result<(Vec<usize>, [usize; 2])> {
    let (batch, &[rows, columns]) = matrices(shape)?;
    let [row, column] = corner(attrs.int("offset"), [rows, columns]);
    Ok(([batch, &[rows * columns]].concat(), [(row * columns + column).min(rows * columns), columns + 1]))
}

fn decompose_diagonal(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (flat, [start, step]) = flattened(inputs[0].shape(), attrs)?;
    let (last, diagonal) = (flat.len() - 1, infer_diagonal(&[inputs[0].spec()], attrs)?.remove(0));
    let mut ranges = vec![[0, isize::MAX, 1]; last];
    ranges.push([start, start + diagonal.shape()[last] * step, step].map(|it| it as isize));
    Ok(vec![inputs[0].reshape(flat).slice(ranges)])
}

fn decompose_embed(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (flat, places) = flattened(attrs.shape("shape"), attrs)?;
    let last = flat.len() - 1;
    Ok(vec![inputs[0].spread_along(last, flat[last], places, 0.0).reshape(attrs.shape("shape"))])
}
