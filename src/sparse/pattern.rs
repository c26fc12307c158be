//! Where a matrix may have entries.

use std::fmt;
use std::sync::Arc;

use super::colouring::{Lines, Plan};
use crate::error::{Result, ensure};
use crate::kernels::pool::ensure_room;

/// The places where a matrix may be other than zero, grouped into passes. Make it once and use it at many points.
/// Clones are cheap.
#[derive(Clone)]
pub struct Pattern {
    shared: Arc<(Lines, Plan)>,
    pub(super) is_verified: bool,
}

impl Pattern {
    /// From the shape, and the row and column of each entry. They may come in any order, and more than once.
    ///
    /// # Errors
    /// `InvalidArgument` if an entry lies outside the shape, and `ResourceExhausted` if memory cannot hold that.
    pub fn new(shape: [usize; 2], entries: impl IntoIterator<Item = impl Into<(usize, usize)>>) -> Result<Self> {
        ensure_room(shape[0].max(shape[1]), 64, "rows and columns")?;
        Self::of(shape, entries.into_iter().map(Into::into).collect())
    }

    /// A square pattern with these entries and their mirror images.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn symmetric(size: usize, entries: impl IntoIterator<Item = impl Into<(usize, usize)>>) -> Result<Self> {
        Self::new(
            [size; 2],
            entries.into_iter().map(Into::into).flat_map(|(row, column)| [(row, column), (column, row)]),
        )
    }

    /// The main diagonal, with so many others below and above it.
    ///
    /// # Errors
    /// `ResourceExhausted` if memory cannot hold it.
    pub fn banded([rows, columns]: [usize; 2], below: usize, above: usize) -> Result<Self> {
        let width = below.saturating_add(above).saturating_add(1);
        ensure_room(rows.min(columns).saturating_mul(width.min(rows.max(columns))), 64, "entries")?;
        let band = |row: usize| row.saturating_sub(below)..row.saturating_add(above).saturating_add(1).min(columns);
        Self::new([rows, columns], (0..rows).flat_map(|row| band(row).map(move |column| (row, column))))
    }

    fn of(shape: [usize; 2], mut entries: Vec<(usize, usize)>) -> Result<Self> {
        for &(row, column) in &entries {
            ensure!(row < shape[0] && column < shape[1], "the entry ({row}, {column}) is outside the shape {shape:?}");
        }
        entries.sort_unstable();
        entries.dedup();
        let rows = Lines::new(shape, || entries.iter().copied());
        drop(entries);
        let plan = Plan::new(&rows)?;
        Ok(Self { shared: Arc::new((rows, plan)), is_verified: false })
    }

    /// The same pattern, with one more pass at each use that fails if it lacks an entry.
    pub fn verified(self) -> Self {
        Self { is_verified: true, ..self }
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> [usize; 2] {
        self.rows().shape()
    }

    /// How many forward and reverse passes a Jacobian or a Hessian takes.
    pub fn passes(&self) -> usize {
        self.plan().passes.len() + usize::from(self.is_verified)
    }

    /// Where each row's entries start, and then how many there are in all.
    pub fn row_starts(&self) -> &[usize] {
        &self.rows().starts
    }

    /// The column of each entry. They rise within each row.
    pub fn columns(&self) -> &[usize] {
        &self.rows().places
    }

    pub(super) fn rows(&self) -> &Lines {
        &self.shared.0
    }

    pub(super) fn plan(&self) -> &Plan {
        &self.shared.1
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pattern({:?}, {} entries, {} passes)", self.shape(), self.columns().len(), self.passes())
    }
}
