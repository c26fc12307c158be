//! From rows of cells to named columns of numbers.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use unicode_normalization::UnicodeNormalization;

use super::cells::{self, Notation, means_missing};
use super::options::CsvOptions;
use super::rows::Row;
use crate::{Code, Error, Result, Tensor};

/// Named columns of numbers.
#[derive(Clone, Debug)]
pub struct Table {
    names: Vec<String>,
    values: Tensor,
    classes: BTreeMap<String, Vec<String>>,
}

impl Table {
    /// The columns' names.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// `[rows, columns]` of f64.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// The labels of a column that was read as [classes](CsvOptions::classes), in the order of their numbers.
    pub fn classes(&self, column: &str) -> Option<&[String]> {
        self.classes.get(column).map(Vec::as_slice)
    }

    /// Takes one column out, as a target. Returns the other columns, `[rows, columns - 1]`, and that one, `[rows]`.
    ///
    /// # Errors
    /// `NotFound` if no column has this name, and `InvalidArgument` if several have.
    pub fn split_column(&self, name: &str) -> Result<(Tensor, Tensor)> {
        let target = position(&self.names, name).map_err(|refusal| refusal.into_error(None))?;
        let parts = self.values.split([target, 1, self.names.len() - target - 1], 1);
        Ok((Tensor::concat(&[&parts[0], &parts[2]], 1), parts[1].squeeze(1)))
    }
}

/// What is wrong, and what to do about it if the file's layout is otherwise as the options say.
pub(super) struct Refusal {
    code: Code,
    problem: String,
    cure: String,
}

impl Refusal {
    fn new(problem: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { code: Code::InvalidArgument, problem: problem.into(), cure: cure.into() }
    }

    pub(super) fn into_error(self, better_cure: Option<String>) -> Error {
        Error::new(self.code, format!("{}: {}", self.problem, better_cure.unwrap_or(self.cure)))
    }
}

pub(super) fn build(mut rows: Vec<Row>, options: &CsvOptions) -> Result<Table, Refusal> {
    drop_footer(&mut rows, options.skip_footer.unwrap_or(0));
    let no_rows = || Refusal::new("it has no rows of numbers", "check the file, and any lines that are skipped");
    let first = rows.iter().position(|row| row.width() > 0).ok_or_else(no_rows)?;
    let (first_line, names) = (rows[first].line, names(&rows[first..], options)?);
    if options.header != Some(false) {
        rows.drain(..=first);
    }
    let rows = without_gaps(rows, names.len(), options)?;
    let last = rows.last().ok_or_else(no_rows)?;
    let columns = choose(&names, &rows, options)?;
    if options.skip_footer.is_none() && is_totals(last, &columns) {
        let cure = "leave it out with `CsvOptions::skip_footer(1)`, or keep it with `skip_footer(0)`";
        return Err(Refusal::new(format!("line {} seems to hold totals", last.line), cure));
    }

    let mut values = Vec::new();
    for row in &rows {
        let read = check_length(row, names.len(), first_line).and_then(|()| {
            columns.iter().try_for_each(|column| column.read(row, options).map(|value| values.push(value)))
        });
        read.map_err(|refusal| reconsider(refusal, row, &rows))?;
    }
    let values = Tensor::from_vec(values, [rows.len(), columns.len()]).expect("each row gave each column a value");
    let names = columns.iter().map(|column| column.name.to_owned()).collect();
    let labels = |column: &Column| Some(column.labels.as_ref()?.iter().map(|&label| label.to_owned()).collect());
    let classes = columns.iter().filter_map(|column| Some((column.name.to_owned(), labels(column)?))).collect();
    Ok(Table { names, values, classes })
}

fn drop_footer(rows: &mut Vec<Row>, count: usize) {
    let filled = |rows: &[Row]| rows.iter().rposition(|row| row.width() > 0);
    for _ in 0..count.min(rows.len()) {
        rows.truncate(filled(rows).unwrap_or(0));
        rows.truncate(filled(rows).map_or(0, |last| last + 1));
    }
    while rows.pop_if(|row| row.cells.is_empty()).is_some() {}
}

fn names(rows: &[Row], options: &CsvOptions) -> Result<Vec<String>, Refusal> {
    let (first, notation) = (&rows[0], Notation::of(options));
    if let (None, Some(cell)) = (options.header, first.cells.iter().find(|cell| notation.read(cell).is_some())) {
        let problem = format!("line {} holds the number {cell}, so it may be names or data", first.line);
        return Err(Refusal::new(problem, "say which with `CsvOptions::header`"));
    }
    if options.header.is_none() && first.cells.iter().all(means_missing) {
        let problem = format!("line {} may be names or missing values", first.line);
        return Err(Refusal::new(problem, "say which with `CsvOptions::header`"));
    }
    if options.header != Some(false) {
        return Ok(first.cells.iter().take(first.width()).map(Into::into).collect());
    }
    // A missing value at the end of the first row of data does not make the table narrower.
    let width = rows.iter().map(Row::width).max().unwrap_or(0).min(first.cells.len());
    Ok((1..=width).map(|number| number.to_string()).collect())
}

/// pandas writes a row of missing values just as a spreadsheet writes a gap between rows.
fn without_gaps(rows: Vec<Row>, width: usize, options: &CsvOptions) -> Result<Vec<Row>, Refusal> {
    let mut kept = Vec::with_capacity(rows.len());
    for row in rows {
        // Only quotes can make a line of one empty cell, and they are written to say that it is no gap.
        let is_data = row.width() > 0 || (width == 1 && row.cells.len() == 1);
        match (options.keep_empty_rows, options.missing) {
            _ if is_data => kept.push(row),
            _ if row.cells.is_empty() && width > 1 => {}
            (Some(true), _) => kept.push(Row { cells: std::iter::repeat_n("", width).collect(), ..row }),
            (Some(false), _) | (None, None) => {}
            (None, Some(_)) => {
                let problem = format!("line {} is empty, so it may be a gap or a row of missing values", row.line);
                return Err(Refusal::new(problem, "say which with `CsvOptions::keep_empty_rows`"));
            }
        }
    }
    Ok(kept)
}

struct Column<'a> {
    index: usize,
    name: &'a str,
    labels: Option<Vec<&'a str>>,
    numbers: HashMap<&'a str, usize>,
}

fn choose<'a>(names: &'a [String], rows: &'a [Row], options: &'a CsvOptions) -> Result<Vec<Column<'a>>, Refusal> {
    options.classes.keys().try_for_each(|name| position(names, name).map(drop))?;
    let cells = |index: usize| rows.iter().filter_map(move |row| row.cells.get(index));
    let chosen: Vec<usize> = match &options.columns {
        Some(wanted) => wanted.iter().map(|name| position(names, name)).collect::<Result<_, _>>()?,
        None => {
            let row_labels = names.iter().take_while(|name| is_unnamed(name)).count();
            let is_spacer = |index: usize| names[index].is_empty() && cells(index).all(str::is_empty);
            (row_labels..names.len()).filter(|&index| !is_spacer(index)).collect()
        }
    };
    let column = |index: usize| {
        let labels: Option<Vec<&str>> = options.classes.get(&names[index]).map(|given| match given {
            Some(given) => given.iter().map(String::as_str).collect(),
            None => Vec::from_iter(BTreeSet::from_iter(cells(index).filter(|cell| !is_missing(cell, options)))),
        });
        let numbers = labels.iter().flatten().copied().zip(0..).collect();
        Column { index, name: &names[index], labels, numbers }
    };
    let columns: Vec<_> = chosen.into_iter().map(column).collect();
    let mut found = columns.iter().filter(|column| options.classes.get(column.name) == Some(&None));
    found.try_for_each(|column| check_spelling(column.name, column.labels.as_deref().unwrap_or_default()))?;
    Ok(columns)
}

/// One class that is typed in two ways would become two.
fn check_spelling(column: &str, labels: &[&str]) -> Result<(), Refusal> {
    let mut spellings = HashMap::new();
    for label in labels {
        let mut spelling = String::from_iter(label.nfkc());
        // Letters such as `a` and `A` are classes of their own in handwriting.
        if spelling.chars().count() > 1 {
            let words: Vec<_> = spelling.trim_end_matches(['.', '\0']).split_whitespace().collect();
            spelling = words.join(" ").to_lowercase();
        }
        if let Some(other) = spellings.insert(spelling, label) {
            let problem = format!("in the column {column:?}, {other:?} and {label:?} may be one label or two");
            return Err(Refusal::new(problem, "spell them alike, or list both in `CsvOptions::classes_in`"));
        }
    }
    Ok(())
}

/// pandas and R give their row labels no name, and pandas calls them `Unnamed: 0` once it has read them back.
fn is_unnamed(name: &str) -> bool {
    name.is_empty() || name.strip_prefix("Unnamed: ").is_some_and(|number| number.parse::<f64>().is_ok())
}

fn is_missing(cell: &str, options: &CsvOptions) -> bool {
    means_missing(cell) || options.missing_words.iter().any(|word| word == cell)
}

impl Column<'_> {
    fn read(&self, row: &Row, options: &CsvOptions) -> Result<f64, Refusal> {
        let (cell, notation) = (&row.cells[self.index], Notation::of(options));
        let value = match self.labels {
            Some(_) => self.numbers.get(cell).map(|&number| number as f64),
            None => notation.read(cell).filter(|_| !options.missing_words.iter().any(|word| word == cell)),
        };
        if let Some(value) = value {
            return Ok(value);
        }
        let name = if options.header == Some(false) { String::new() } else { format!(" ({:?})", self.name) };
        let place = || format!("line {}, column {}{name}", row.line, self.index + 1);
        if is_missing(cell, options) || (self.labels.is_none() && cell.eq_ignore_ascii_case("None")) {
            let as_label = if self.labels.is_some() { "; if it is a label, list it in `classes_in`" } else { "" };
            let cure = || format!("fill it in, or set `CsvOptions::missing`{as_label}");
            return options.missing.ok_or_else(|| Refusal::new(format!("{}: the value is missing", place()), cure()));
        }
        let shown: String = cell.chars().take(40).collect();
        let (kind, cure) = match self.labels {
            Some(_) => ("one of the labels", "correct it, or list it in `CsvOptions::classes_in`".into()),
            None => ("a finite number", cells::cure(cell, notation, self.name)),
        };
        Err(Refusal::new(format!("{}: {shown:?} is not {kind}", place()), cure))
    }
}

fn check_length(row: &Row, expected: usize, first_line: usize) -> Result<(), Refusal> {
    let (count, cure) = match (row.cells.len(), row.width()) {
        (count, _) if count < expected => (count, "end it with an empty cell for each value that is missing"),
        (_, count) if count > expected => {
            (count, "give each column a name, even one of row labels, and quote each value that holds the delimiter")
        }
        _ => return Ok(()),
    };
    let place = format!("line {}, column {}", row.line, count.min(expected) + 1);
    Err(Refusal::new(format!("{place}: the row has {count} values, but line {first_line} has {expected}"), cure))
}

/// A row that does not fit may be no data at all.
fn reconsider(mut refusal: Refusal, row: &Row, rows: &[Row]) -> Refusal {
    let after = rows.iter().rev().take_while(|other| other.line > row.line);
    let is_short = |other: &Row| other.width() < rows[0].width();
    if row.starts_with(b'#') && !rows.iter().all(|other| other.starts_with(b'#')) {
        refusal.cure = "if lines that start with # are comments, set `CsvOptions::comment(b'#')`".into();
    } else if row.line > rows[0].line && after.clone().all(is_short) {
        let count = 1 + after.count();
        refusal.cure += &format!("; if it is a footer, set `CsvOptions::skip_footer({count})`");
    }
    refusal
}

/// Whether the row's label says so. In a column that is read as numbers, the label is refused anyway.
fn is_totals(row: &Row, columns: &[Column]) -> bool {
    const LABELS: [&str; 7] = ["total", "totals", "grand total", "subtotal", "sum", "average", "mean"];
    let Some((index, label)) = row.cells.iter().enumerate().find(|(_, cell)| !cell.is_empty()) else { return false };
    let is_number = columns.iter().any(|column| column.index == index && column.labels.is_none());
    !is_number && LABELS.iter().any(|word| word.eq_ignore_ascii_case(label.trim_end_matches(':')))
}

fn position(names: &[String], name: &str) -> Result<usize, Refusal> {
    match (0..names.len()).filter(|&column| names[column] == name).collect::<Vec<_>>()[..] {
        [column] => Ok(column),
        [] => {
            let problem = format!("there is no column {name:?} among {names:?}");
            Err(Refusal { code: Code::NotFound, ..Refusal::new(problem, "spell it as the header does") })
        }
        _ => Err(Refusal::new(format!("several columns are named {name:?}"), "rename all but one")),
    }
}
