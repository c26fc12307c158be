//! Cuts text into rows of cells, each with its line.

use ::csv::{ReaderBuilder, StringRecord};

use super::cells::{is_placeholder, may_be_number};
use super::options::CsvOptions;
use crate::Result;
use crate::data::invalid;

const LINE_ENDS: [char; 2] = ['\r', '\n'];

pub(super) struct Row {
    /// Where it starts, from 1.
    pub(super) line: usize,
    /// Trimmed. An empty line has none.
    pub(super) cells: StringRecord,
}

impl Row {
    /// How many cells it has, without the empty ones at its end.
    pub(super) fn width(&self) -> usize {
        self.cells.len() - self.cells.iter().rev().take_while(|cell| cell.is_empty()).count()
    }

    pub(super) fn starts_with(&self, mark: u8) -> bool {
        self.cells.get(0).is_some_and(|cell| cell.as_bytes().first() == Some(&mark) && !is_placeholder(cell))
    }
}

/// The first `limit` rows after the lines that are skipped, without comments.
pub(super) fn split(text: &str, options: &CsvOptions, limit: usize) -> Result<Vec<Row>> {
    let text = &text[line_starts(text.as_bytes()).nth(options.skip_lines).unwrap_or(text.len())..];
    let mut reader = ReaderBuilder::new();
    let mut reader = reader.has_headers(false).flexible(true).delimiter(options.delimiter).from_reader(text.as_bytes());
    // The reader counts neither lone carriage returns nor the empty lines before a row.
    let (mut rows, mut line, mut counted) = (Vec::new(), options.skip_lines.saturating_add(1), 0);
    let mut record = StringRecord::new();
    while rows.len() < limit && reader.read_record(&mut record).map_err(|error| invalid(error.to_string()))? {
        let end = reader.position().byte() as usize;
        let start = end - text[counted..end].trim_start_matches(LINE_ENDS).len();
        let source = text[start..end].trim_end_matches(LINE_ENDS);
        let (first_free, gap) = (line + usize::from(counted > 0), line_ends(&text[counted..start]));
        rows.extend((first_free..line + gap).map(|line| Row { line, cells: StringRecord::new() }));
        line += gap;

        if !quotes_are_sound(&record, &text[start..end]) {
            let problem = "a quote that opens a cell is not closed properly, and so takes in the next lines";
            return Err(invalid(format!("line {line}: {problem}: close it, and double any quote within the cell")));
        }
        let mut row = Row { line, cells: record.clone() };
        row.cells.trim();
        if row.cells.len() == 1 && source.trim().is_empty() {
            row.cells.clear();
        }
        let is_quoted = source.starts_with('"');
        if is_quoted || !options.comment.is_some_and(|mark| row.starts_with(mark)) {
            rows.push(row);
        } else if source.contains(LINE_ENDS) {
            return Err(invalid(format!("line {line}: a quote in this comment takes in the next lines: remove it")));
        }
        (line, counted) = (line + line_ends(source), start + source.len());
    }
    if options.delimiter == b' ' {
        unpad(&mut rows);
    }
    Ok(rows)
}

/// Whether each cell that spans lines is quoted as the format says. The reader forgives a stray quote, and rows vanish.
fn quotes_are_sound(record: &StringRecord, mut source: &str) -> bool {
    record.iter().filter(|cell| cell.contains(LINE_ENDS)).all(|cell| {
        // Spaces after the closing quote have become part of the cell.
        let quoted = |cell: &str| source.split_once(&format!("\"{}\"", cell.replace('"', "\"\"")));
        quoted(cell).or_else(|| quoted(cell.trim_end_matches(' '))).map(|(_, rest)| source = rest).is_some()
    })
}

/// Spaces in a row are padding, unless the first row has none and shows that the others have empty cells there.
fn unpad(rows: &mut [Row]) {
    let mut filled = rows.iter().filter(|row| row.width() > 0).map(|row| &row.cells);
    let Some(first) = filled.next() else { return };
    // A header's first cell is empty above row labels, which are never empty themselves.
    let is_plain = first.iter().skip(1).all(|cell| !cell.is_empty());
    let has_labels = first[0].is_empty() && !first.iter().any(may_be_number);
    let fits = |cells: &StringRecord| cells.len() == first.len() && !(has_labels && cells[0].is_empty());
    if is_plain && (has_labels || !first[0].is_empty()) && filled.all(fits) {
        return;
    }
    rows.iter_mut().for_each(|row| row.cells = row.cells.iter().filter(|cell| !cell.is_empty()).collect());
}

fn line_starts(bytes: &[u8]) -> impl Iterator<Item = usize> {
    let ends_line = |at: usize| bytes[at] == b'\n' || bytes[at] == b'\r' && bytes.get(at + 1) != Some(&b'\n');
    (0..=bytes.len()).filter(move |&at| at == 0 || ends_line(at - 1))
}

pub(super) fn line_ends(text: &(impl AsRef<[u8]> + ?Sized)) -> usize {
    line_starts(text.as_ref()).count() - 1
}
