//! Why a file that was refused does not fit its options. Nothing here decides how a file is read.

use std::cmp::Reverse;

use super::cells::{may_be_number, means_missing};
use super::options::CsvOptions;
use super::rows::{Row, split};

const DELIMITERS: [u8; 5] = *b",;\t| ";

/// How many rows are looked at.
const SAMPLE: usize = 200;

/// The options that the top of the file seems to need, if they are not those that were given.
pub(super) fn layout(text: &str, options: &CsvOptions) -> Option<String> {
    let sample = |delimiter: u8| {
        let mut rows = split(text, &options.clone().delimiter(delimiter), SAMPLE).unwrap_or_default();
        rows.retain(|row| row.width() > 0);
        (delimiter, rows)
    };
    let others = DELIMITERS.into_iter().filter(|&mark| mark != options.delimiter).map(sample);
    let candidates = [sample(options.delimiter)].into_iter().chain(others.filter(|(_, rows)| is_table(rows)));
    let (delimiter, rows) = candidates.min_by_key(|(_, rows)| Reverse(score(rows)))?;

    let mut advice = Vec::new();
    if delimiter != options.delimiter {
        let mark = char::from(delimiter);
        advice.push(format!("if {mark:?} separates the values, set `CsvOptions::delimiter(b{mark:?})`"));
    }
    advice.extend(above_the_data(&rows, options));
    (!advice.is_empty()).then(|| advice.join("; "))
}

fn numbers(row: &Row) -> usize {
    row.cells.iter().filter(|cell| may_be_number(cell)).count()
}

/// How many cells most rows have.
fn usual_length(rows: &[Row]) -> usize {
    let count = |len: usize| rows.iter().filter(|row| row.cells.len() == len).count();
    rows.iter().map(|row| row.cells.len()).max_by_key(|&len| count(len)).unwrap_or(0)
}

/// Whether the rows with numbers mostly agree on having several cells, as words that are split at spaces would not.
fn is_table(rows: &[Row]) -> bool {
    let length = usual_length(rows);
    let data: Vec<_> = rows.iter().filter(|row| numbers(row) > 0 && !row.starts_with(b'#')).collect();
    length > 1 && 3 * data.iter().filter(|row| row.cells.len() == length).count() >= 2 * data.len()
}

/// The right delimiter sets the most numbers free, and leaves the most rows of one length.
fn score(rows: &[Row]) -> (usize, usize) {
    let length = usual_length(rows);
    let regular = || rows.iter().filter(|row| row.cells.len() == length);
    (regular().map(numbers).sum(), if length > 1 { regular().count() } else { 0 })
}

fn above_the_data(rows: &[Row], options: &CsvOptions) -> Option<String> {
    let first = rows.first()?;
    let most = rows.iter().map(numbers).max().filter(|&most| most > 0)?;
    let data = rows.iter().position(|row| numbers(row) == most && !row.starts_with(b'#'))?;
    let is_names = |row: &Row| {
        let is_wide = row.width() >= rows[data].width().min(2);
        is_wide && numbers(row) == 0 && !row.cells.iter().all(means_missing) && !row.starts_with(b'#')
    };
    let header = rows[..data].iter().rposition(is_names);
    let fits = |row: &Row| row.cells.len() >= rows[data].width() && row.width() >= rows[data].width().min(2);
    let has_header = options.header != Some(false);

    let may_be_header = header.is_none() && has_header && fits(first) && first.width() <= rows[data].cells.len();
    if first.starts_with(b'#') && (!may_be_header || rows[1].starts_with(b'#')) {
        return Some("if lines that start with # are comments, set `CsvOptions::comment(b'#')`".into());
    }
    let skip = |row: &Row| format!("`CsvOptions::skip_lines({})`", row.line - 1);
    match header {
        Some(0) if !has_header => Some(format!("if line {} is a header, set `CsvOptions::header(true)`", first.line)),
        Some(index @ 1..) => {
            let (row, line) = (&rows[index], rows[index].line);
            let as_units = if is_names(first) { format!("; if line {line} holds units, delete it") } else { "".into() };
            Some(format!("if line {line} is the header, below a title, set {}{as_units}", skip(row)))
        }
        _ if data > 0 && !fits(first) && rows[data].cells.len() == usual_length(rows) => {
            let top = rows.iter().find(|row| fits(row))?;
            Some(format!("if line {} is a title, set {}", first.line, skip(top)))
        }
        _ => None,
    }
}
