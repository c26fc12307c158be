//! Tables of numbers in CSV files.

mod advice;
mod cells;
mod options;
mod rows;
mod table;

use std::io::{ErrorKind, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
pub use options::CsvOptions;
pub use table::Table;

use super::invalid;
use crate::io::fs;
use crate::{Code, Error, Result};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// Reads a table of numbers from a CSV file in UTF-8, gzipped or not.
///
/// Empty rows, empty columns with no name, and empty cells at the ends of rows are passed over. So are the first columns
/// if the header gives them no name: those are row labels, as pandas and R write them.
///
/// ```
/// use gradtape::data::{CsvOptions, read_csv};
///
/// # gradtape::io::fs::write_atomic("mem://houses.csv", |file| Ok(file.write_all(b"area;price\n50;1,5\n80;2,25")?))?;
/// let table = read_csv("mem://houses.csv", &CsvOptions::new().delimiter(b';').decimal_comma(true))?;
/// let (features, prices) = table.split_column("price")?;
/// assert_eq!(prices.to_vec::<f64>(), [1.5, 2.25]);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// Those of the file system. `InvalidArgument`, with the file, line, column and cure, for a cell that is not a finite
/// number, a row of another length, or what could be read in two ways; and if there are no rows.
pub fn read_csv(path: impl AsRef<Path>, options: &CsvOptions) -> Result<Table> {
    let bytes = fs::read(&path)?;
    inflated(bytes).and_then(|bytes| parse(&bytes, options)).map_err(|error| error.context(path.as_ref().display()))
}

fn inflated(bytes: Vec<u8>) -> Result<Vec<u8>> {
    if !bytes.starts_with(GZIP_MAGIC) {
        return Ok(bytes);
    }
    let mut text = Vec::new();
    match MultiGzDecoder::new(&bytes[..]).read_to_end(&mut text) {
        Ok(_) => Ok(text),
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(error.into()),
        Err(error) => Err(Error::new(Code::DataLoss, format!("its gzip data is truncated or corrupt: {error}"))),
    }
}

fn parse(bytes: &[u8], options: &CsvOptions) -> Result<Table> {
    if !cells::Notation::of(options).is_sound() {
        return Err(invalid("one mark cannot separate both thousands and decimals: see `CsvOptions::decimal_comma`"));
    }
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = 1 + rows::line_ends(&bytes[..error.valid_up_to()]);
        let cure =
            "if it is in another encoding or is a workbook, save it as CSV in UTF-8; if it is an archive, unpack it";
        invalid(format!("line {line}: the file is not text in UTF-8: {cure}"))
    })?;
    let text = text.trim_start_matches('\u{feff}');
    let rows = rows::split(text, options, usize::MAX)?;
    table::build(rows, options).map_err(|refusal| refusal.into_error(advice::layout(text, options)))
}
