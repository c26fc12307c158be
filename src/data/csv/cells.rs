//! What one cell holds.

use std::borrow::Cow;

use super::options::CsvOptions;

/// How R, pandas, spreadsheets, databases, C libraries and the UCI's data sets write that there is no value.
const MISSING: [&str; 16] = [
    "", "NA", "N/A", "#N/A", "#NA", "#N/A N/A", "<NA>", "NaN", "-NaN", "NULL", "\\N", "?", "1.#IND", "-1.#IND",
    "1.#QNAN", "-1.#QNAN",
];

const SPREADSHEET_ERRORS: [&str; 6] = ["#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"];

const THOUSANDS: [char; 6] = [',', '.', ' ', '\'', '’', '_'];

/// The ways in which a file may write its numbers.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Notation {
    decimal_comma: bool,
    thousands: Option<char>,
}

impl Notation {
    pub(super) fn of(options: &CsvOptions) -> Self {
        Self { decimal_comma: options.decimal_comma, thousands: options.thousands }
    }

    fn all() -> impl Iterator<Item = Self> {
        let marks = [None].into_iter().chain(THOUSANDS.map(Some));
        let all = marks.flat_map(|thousands| [false, true].map(|decimal_comma| Self { decimal_comma, thousands }));
        all.filter(|notation| notation.is_sound())
    }

    pub(super) fn is_sound(self) -> bool {
        self.thousands != Some(if self.decimal_comma { ',' } else { '.' })
    }

    /// The finite number that `cell` is.
    pub(super) fn read(self, cell: &str) -> Option<f64> {
        let mut text = match self.thousands {
            Some(mark) => ungrouped(cell, mark)?,
            None => Cow::Borrowed(cell),
        };
        if self.decimal_comma {
            text = Some(&text).filter(|text| !text.contains('.'))?.replace(',', ".").into();
        }
        if !text.is_ascii() {
            text = text.replace('\u{2212}', "-").into();
        }
        text.parse().ok().filter(|number: &f64| number.is_finite())
    }

    /// The options that lead from this notation to `other`.
    fn change_to(self, other: Self) -> String {
        let mut calls = Vec::new();
        if other.decimal_comma != self.decimal_comma {
            calls.push(format!("`CsvOptions::decimal_comma({})`", other.decimal_comma));
        }
        match (self.thousands, other.thousands) {
            (_, Some(mark)) => calls.push(format!("`CsvOptions::thousands({mark:?})`")),
            (Some(_), None) => calls.push("no `CsvOptions::thousands`".into()),
            (None, None) => {}
        }
        calls.join(" and ")
    }
}

/// `cell` without the marks between its groups of digits, unless they are where none belong, as in `1,5`.
fn ungrouped(cell: &str, mark: char) -> Option<Cow<'_, str>> {
    let is_mark = |c: char| c == mark || (mark == ' ' && c.is_whitespace());
    let unsigned = cell.trim_start_matches(['+', '-', '\u{2212}']);
    let whole = unsigned.split(|c: char| !c.is_ascii_digit() && !is_mark(c)).next()?;
    let groups: Vec<_> = whole.split(is_mark).map(str::len).collect();
    let [first, ref middle @ .., last] = groups[..] else { return Some(cell.into()) };
    // In India, all groups but the last have two digits.
    let fits = (1..=3).contains(&first) && middle.iter().all(|len| (2..=3).contains(len)) && last == 3;
    (fits && !whole.starts_with('0')).then(|| cell.replacen(whole, &whole.replace(is_mark, ""), 1).into())
}

/// Whether any notation reads it.
pub(super) fn may_be_number(cell: &str) -> bool {
    cell.contains(|c: char| c.is_ascii_digit()) && Notation::all().any(|notation| notation.read(cell).is_some())
}

pub(super) fn means_missing(cell: &str) -> bool {
    MISSING.iter().any(|word| word.eq_ignore_ascii_case(cell))
}

/// Whether it is a spreadsheet's word for a value that it does not have.
pub(super) fn is_placeholder(cell: &str) -> bool {
    means_missing(cell) || SPREADSHEET_ERRORS.contains(&cell)
}

/// What to do about a cell of `column` that is not a number in this notation.
pub(super) fn cure(cell: &str, notation: Notation, column: &str) -> String {
    let mut readings: Vec<(f64, Notation)> = Vec::new();
    for (number, other) in Notation::all().filter_map(|other| Some((other.read(cell)?, other))) {
        if readings.iter().all(|known| known.0 != number) {
            readings.push((number, other));
        }
    }
    let as_missing = "if it stands for a missing value, set `CsvOptions::missing_words`";
    let leave_out = "to leave the column out, set `CsvOptions::columns`";
    if !readings.is_empty() {
        let advise = |&(number, other): &_| format!("if it is {number}, set {}", notation.change_to(other));
        readings.iter().map(advise).collect::<Vec<_>>().join("; ")
    } else if cell.contains('\0') {
        "the file is not text in UTF-8, so save it as CSV in UTF-8".into()
    } else if cell == column {
        "the row repeats the header, so delete it".into()
    } else if is_placeholder(cell) || cell.parse::<f64>().is_ok() {
        format!("correct it or, {as_missing}")
    } else {
        let has_digit = cell.contains(char::is_numeric);
        let plain =
            if has_digit { "if it is a date or has a unit or a format, save it as a plain number; " } else { "" };
        format!("{plain}if the column holds labels, set `CsvOptions::classes({column:?})`; {as_missing}; {leave_out}")
    }
}
