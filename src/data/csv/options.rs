//! How a CSV file is laid out.

use std::collections::BTreeMap;

/// How a CSV file is laid out. The default is a header, commas between values, and decimal points.
#[derive(Clone, Debug)]
#[must_use]
pub struct CsvOptions {
    pub(super) header: Option<bool>,
    pub(super) delimiter: u8,
    pub(super) decimal_comma: bool,
    pub(super) thousands: Option<char>,
    pub(super) comment: Option<u8>,
    pub(super) skip_lines: usize,
    pub(super) skip_footer: Option<usize>,
    pub(super) columns: Option<Vec<String>>,
    /// The columns of text, each with its labels unless those are to be found in the file.
    pub(super) classes: BTreeMap<String, Option<Vec<String>>>,
    pub(super) missing: Option<f64>,
    pub(super) missing_words: Vec<String>,
    pub(super) keep_empty_rows: Option<bool>,
}

impl Default for CsvOptions {
    fn default() -> Self {
        Self {
            header: None,
            delimiter: b',',
            decimal_comma: false,
            thousands: None,
            comment: None,
            skip_lines: 0,
            skip_footer: None,
            columns: None,
            classes: BTreeMap::new(),
            missing: None,
            missing_words: Vec::new(),
            keep_empty_rows: None,
        }
    }
}

impl CsvOptions {
    /// The default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the first row holds the columns' names. Without one, they are named `1`, `2` and so on.
    ///
    /// Unless this is called, a first row with a number in it is an error, as it could be either names or data.
    pub fn header(self, header: bool) -> Self {
        Self { header: Some(header), ..self }
    }

    /// What stands between values, such as `b';'` or `b'\t'`. With `b' '`, columns may be padded with more spaces.
    pub fn delimiter(self, delimiter: u8) -> Self {
        Self { delimiter, ..self }
    }

    /// Whether one and a half is written `1,5`.
    pub fn decimal_comma(self, decimal_comma: bool) -> Self {
        Self { decimal_comma, ..self }
    }

    /// What may stand between groups of digits, as in `1,234.5`. A space stands for any kind of space.
    pub fn thousands(self, mark: char) -> Self {
        Self { thousands: Some(mark), ..self }
    }

    /// Passes over the lines that start with this mark, such as `b'#'`. A spreadsheet's `#N/A` is still a cell.
    pub fn comment(self, mark: u8) -> Self {
        Self { comment: Some(mark), ..self }
    }

    /// How many lines to pass over at the top, such as a title.
    pub fn skip_lines(self, skip_lines: usize) -> Self {
        Self { skip_lines, ..self }
    }

    /// How many rows to pass over at the end, such as totals. Empty ones do not count.
    ///
    /// Unless this is called, a last row that is labelled `Total` is an error.
    pub fn skip_footer(self, rows: usize) -> Self {
        Self { skip_footer: Some(rows), ..self }
    }

    /// Reads only these columns, in this order. The others may hold text.
    pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: Some(strings(names)), ..self }
    }

    /// Reads a column of text, or of `False` and `True`, as classes: each label becomes its place among the sorted labels
    /// of the file, which [`Table::classes`](super::Table::classes) gives. Calls add up.
    ///
    /// Labels that differ only in case, spaces, Unicode form or a final stop are an error, as they may be one class.
    pub fn classes(mut self, column: impl Into<String>) -> Self {
        self.classes.insert(column.into(), None);
        self
    }

    /// The same with these labels, in this order, so that several files agree. Any other is an error.
    pub fn classes_in(
        mut self,
        column: impl Into<String>,
        labels: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.classes.insert(column.into(), Some(strings(labels)));
        self
    }

    /// What stands for a cell that is empty, or holds a usual word for that: `NA`, `N/A`, `#N/A`, `NaN`, `NULL`, `None`,
    /// `?` and the like, in any case. By default such a cell is an error. Among classes, `None` is a label.
    pub fn missing(self, value: f64) -> Self {
        Self { missing: Some(value), ..self }
    }

    /// Other cells that are [`missing`](Self::missing), such as `-` or `-999`.
    pub fn missing_words(self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { missing_words: strings(words), ..self }
    }

    /// Whether a row of empty cells, such as `,,`, is a row of missing values or a gap. In a file of one column, that
    /// includes an empty line between rows.
    ///
    /// Unless this is called it is a gap or, with [`missing`](Self::missing), an error, as it could then be either.
    pub fn keep_empty_rows(self, keep: bool) -> Self {
        Self { keep_empty_rows: Some(keep), ..self }
    }
}

fn strings(items: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}
