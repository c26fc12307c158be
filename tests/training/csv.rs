//! CSV files.

use gradtape::Result;
use gradtape::data::{CsvOptions, Table, read_csv};
use gradtape::prelude::*;

use crate::files::gzip;
use crate::{assert_says, put};

fn csv(text: impl AsRef<[u8]>, options: CsvOptions) -> Result<Table> {
    read_csv(put(&format!("mem://{:?}/table.csv", std::thread::current().id()), text.as_ref()), &options)
}

#[test]
fn csv_gives_the_same_table_however_it_was_saved() {
    let new = CsvOptions::new;
    let forms = [
        ("a,b\n1.5,-2\n3,4000\n", new()),
        ("\u{feff}\"a\",\"b\"\r\n\"1.5\",\"-2\"\r\n3,4e3", new()),
        ("\ra , b,\r 1.5,\u{a0}-2,\r,,\r\r+3.,4000,,\r", new()),
        ("a;b\n1,5;-2\n3;4000\n", new().delimiter(b';').decimal_comma(true)),
        ("A \"title\r\n\r\na\tb\r\n1.5\t-2\r\n3\t4000\r\n", new().delimiter(b'\t').skip_lines(1)),
        (",b,name,a\n0,-2,\"Smith,\nJ\",1.5\n1,4000,,3\n", new().columns(["a", "b"])),
        ("a,b\n1.5,-2\nNA,4000\n", new().missing(3.0)),
    ];
    for (text, options) in forms {
        let table = csv(text, options).unwrap();
        assert_eq!(table.names(), ["a", "b"]);
        assert_eq!(table.values(), &Tensor::new([[1.5, -2.0], [3.0, 4000.0]]), "{text:?}");
    }
}

#[test]
fn csv_columns_are_named_by_the_header_or_by_number() {
    let table = csv("\u{feff}1,2,\n4,5,6\n", CsvOptions::new().header(false).missing(3.0)).unwrap();
    assert_eq!(table.split_column("2").unwrap(), (Tensor::new([[1.0, 3.0], [4.0, 6.0]]), Tensor::new([2.0, 5.0])));
    assert_says(table.split_column("label").unwrap_err(), &["no column \"label\"", "\"3\""]);
    assert_eq!(csv("0,1\n4,5\n", CsvOptions::new().header(true)).unwrap().values(), &Tensor::new([[4.0, 5.0]]));
    assert_says(csv("a,a\n1,2", CsvOptions::new()).unwrap().split_column("a").unwrap_err(), &["several columns"]);
}

#[test]
fn csv_errors_give_the_line_the_column_and_the_cure() {
    let cases: [(&[u8], &[&str]); 13] = [
        (b"a,b\n1,2\n\n\n3,x\n", &["line 5, column 2 (\"b\"): \"x\""]),
        (b"a,b\r\n1,2\r\n\r\n3,x\r\n", &["line 4, column 2"]),
        (b"a,b\r1,2\r1e999,3\r", &["line 3, column 1", "not a finite number"]),
        (b"a,b\n1,\n", &["line 2, column 2", "CsvOptions::missing"]),
        (b"a,b\n1\n", &["line 2, column 2", "1 values, but line 1 has 2"]),
        (b"a,b\n1,2,3\n", &["line 2, column 3", "3 values"]),
        (b"a;b\n1;2\n", &["line 2, column 1", "';' separates"]),
        (b"a;b\n1,5;2\n", &["line 2", "';' separates"]),
        (b"a,b\n\"1,5\",2\n", &["line 2, column 1", "decimal_comma(true)"]),
        (b"Sales\na,b\n1,2\n", &["line 2", "skip_lines"]),
        (b"1,2\n3,4\n", &["line 1", "CsvOptions::header"]),
        (b"a,b\n1,2\n\xe9", &["line 3", "UTF-8"]),
        (b"a,b\n", &["no rows"]),
    ];
    for (text, parts) in cases {
        assert_says(csv(text, CsvOptions::new()).unwrap_err(), &[&["table.csv"], parts].concat());
    }
    assert_says(
        csv("a;b\n1.234;2", CsvOptions::new().delimiter(b';').decimal_comma(true)).unwrap_err(),
        &["\"1.234\""],
    );
}

#[test]
fn row_labels_and_spacers_are_never_features() {
    let forms = [
        ",a,b\n0,1,2\n1,3,4\n",
        "\"\",\"a\",\"b\"\n\"x\",1,2\n\"y\",3,4\n",
        ",,a,b\nx,0,1,2\nx,1,3,4\n",
        ",Unnamed: 0,a,b\n0,0,1,2\n1,1,3,4\n",
        ",a,,b\n,1,,2\n,3,,4\n",
    ];
    for text in forms {
        let table = csv(text, CsvOptions::new().missing(0.0)).unwrap();
        assert_eq!(table.names(), ["a", "b"]);
        assert_eq!(table.values(), &Tensor::new([[1.0, 2.0], [3.0, 4.0]]), "{text:?}");
    }
    assert_eq!(csv(forms[0], CsvOptions::new().columns([""])).unwrap().values(), &Tensor::new([[0.0], [1.0]]));
}

#[test]
fn a_row_of_missing_values_is_never_lost_in_silence() {
    let read = |text: &str, options: CsvOptions| csv(text, options.missing(0.0)).map(|it| it.values().to_vec::<f64>());
    let new = CsvOptions::new;
    assert_eq!(read("a\n1\n\"\"\n3\n\"\"\n\n", new()).unwrap(), [1.0, 0.0, 3.0, 0.0]);
    assert_eq!(read("\"\"\r\n1\r\n", new().header(false)).unwrap(), [0.0, 1.0]);
    assert_says(csv("a\n1\n\"\"\n3\n", new()).unwrap_err(), &["line 3", "CsvOptions::missing"]);
    assert_eq!(read("a,b\n1,2\n\n3,4\n", new()).unwrap(), [1.0, 2.0, 3.0, 4.0]);
    for (text, kept) in [("a\r\n1\r\n\r\n3\r\n", &[1.0, 0.0, 3.0][..]), ("a,b\n1,3\n,\n", &[1.0, 3.0, 0.0, 0.0])] {
        assert_says(read(text, new()).unwrap_err(), &["line 3", "keep_empty_rows"]);
        assert_eq!(read(text, new().keep_empty_rows(true)).unwrap(), kept);
        assert_eq!(read(text, new().keep_empty_rows(false)).unwrap(), [1.0, 3.0]);
    }
}

#[test]
fn the_usual_words_for_a_missing_value_are_known() {
    let text = "a\nN/A\n?\nNULL\n#N/A\nnull\nNone\n<NA>\n-nan\n\\N\n-999\n-\n";
    let options = CsvOptions::new().missing(7.0).missing_words(["-999", "-"]).comment(b'#');
    assert_eq!(csv(text, options).unwrap().values().to_vec::<f64>(), [7.0; 11]);
}

#[test]
fn text_is_read_as_classes() {
    let text = "x,kind,ok\n1,setosa,True\n2, None ,False\n3,?,True\n";
    let options = || CsvOptions::new().classes("kind").classes("ok");
    let table = csv(text, options().missing(-1.0)).unwrap();
    assert_eq!(table.values(), &Tensor::new([[1.0, 1.0, 1.0], [2.0, 0.0, 0.0], [3.0, -1.0, 1.0]]));
    assert_eq!((table.classes("kind").unwrap().join(" "), table.classes("x")), ("None setosa".into(), None));
    assert_says(csv(text, options()).unwrap_err(), &["line 4", "missing", "classes_in"]);
    let listed = csv(text, options().classes_in("kind", ["?", "other", "setosa", "None"])).unwrap();
    assert_eq!(listed.split_column("kind").unwrap().1, Tensor::new([2.0, 3.0, 0.0]));
    assert_says(csv(text, options().classes_in("kind", ["setosa"])).unwrap_err(), &["line 3", "one of the labels"]);
    for twins in ["True\nTRUE", ">50K\n>50K.", "café\ncafe\u{301}", "A1\nＡ１"] {
        assert_says(csv(format!("ok\n{twins}"), CsvOptions::new().classes("ok")).unwrap_err(), &["one label or two"]);
    }
    assert_says(csv(text, options().classes("kinds")).unwrap_err(), &["no column \"kinds\""]);
}

#[test]
fn each_refusal_names_an_option_that_reads_the_file() {
    let new = CsvOptions::new;
    let bare = || new().header(false);
    let cases = [
        ("a,b\n\"1,234\",2\n3,4\n", new(), "1234, set `CsvOptions::thousands(',')`", new().thousands(',')),
        ("a,b\n1\u{202f}234,2\n3,4\n", new(), "thousands(' ')", new().thousands(' ')),
        ("a,b\n1.234,2\n3,4\n", new().decimal_comma(true), "thousands('.')", new().decimal_comma(true).thousands('.')),
        ("# by me, today\n# x\na,b\n1234,2\n3,4\n", new(), "comment(b'#')", new().comment(b'#')),
        ("# a,b\n1234,2\n3,4\n", bare(), "comment(b'#')", bare().comment(b'#')),
        ("# a b\n 1234  2\n    3  4\n", new(), "comment(b'#')", bare().comment(b'#').delimiter(b' ')),
        ("a,b\n1234,2\n# 5,6\n3,4\n", new(), "comment(b'#')", new().comment(b'#')),
        ("Sales, 2024\na,b\n1234,2\n3,4\n", new(), "skip_lines(1)", new().skip_lines(1)),
        ("Sales, by region\n\na,b\n1234,2\n3,4\n", new(), "skip_lines(2)", new().skip_lines(2)),
        ("Sales, by day, and region\na,b\n1234,2\n3,4\n", new(), "skip_lines(1)", new().skip_lines(1)),
        ("Sales,\n,\na,b\n1234,2\n3,4\n", new().columns(["a", "b"]), "skip_lines(2)", new().skip_lines(2)),
        ("Sales\n1234,2\n3,4\n", bare(), "skip_lines(1)", bare().skip_lines(1)),
        ("sep=;\na;b\n1234;2\n3;4\n", new(), "delimiter(b';')", new().delimiter(b';').skip_lines(1)),
        ("a,b\n1234,2\n3,4\n", bare(), "header(true)", new()),
        ("1.234e+03 2.0e+00\n3.0e+00 4.0e+00\n", new(), "delimiter(b' ')", bare().delimiter(b' ')),
        ("  1234    2\n     3    4\n", bare(), "delimiter(b' ')", bare().delimiter(b' ').missing(0.0)),
        ("a\tb\n1234\t2\n3\t4\n", new().columns(["a"]), "delimiter(b'\\t')", new().delimiter(b'\t')),
        ("a,b\n1234,2\n3,4\n\nFrom us\n", new(), "skip_footer(1)", new().skip_footer(1)),
        (",a,b\nx,1234,2\ny,3,4\nTotal,1237,6\n", new(), "skip_footer(1)", new().skip_footer(1)),
        ("a,b\n1234,-\n3,4\n", new().missing(2.0), "missing_words", new().missing(2.0).missing_words(["-"])),
    ];
    for (text, wrong, advice, right) in cases {
        assert_says(csv(text, wrong).unwrap_err(), &[advice]);
        assert_eq!(csv(text, right).unwrap().values(), &Tensor::new([[1234.0, 2.0], [3.0, 4.0]]), "{text:?}");
    }
    assert_says(csv("a\n\"1,234\"\n", new()).unwrap_err(), &["1.234, set", "decimal_comma(true)", "1234, set"]);
    assert_says(csv("a\n\"1,5\"\n", new().thousands(',')).unwrap_err(), &["decimal_comma(true)"]);
    assert_says(csv("a,b\n1,True\n", new()).unwrap_err(), &["CsvOptions::classes(\"b\")"]);
    assert_says(csv("a,b\n1,2\na,b\n3,4\n", new()).unwrap_err(), &["line 3", "repeats the header"]);
}

#[test]
fn a_stray_quote_does_not_swallow_rows() {
    for text in ["a,note\n1,\"tall\n2,short\n", "a,note\n1,\"tall\n2,\"short\n3,x\n"] {
        assert_says(csv(text, CsvOptions::new().columns(["a"])).unwrap_err(), &["line 2", "quote"]);
    }
    assert_says(csv("# a,\"b\n1\n# c\"\n2\n", CsvOptions::new().comment(b'#')).unwrap_err(), &["line 1", "comment"]);
}

#[test]
fn single_spaces_can_still_enclose_an_empty_cell() {
    let table = csv(" a b\n0  2\n1 3 \n", CsvOptions::new().delimiter(b' ').missing(9.0)).unwrap();
    assert_eq!(table.values(), &Tensor::new([[9.0, 2.0], [3.0, 9.0]]));
}

#[test]
fn gzip_is_read_and_other_packaging_is_named() {
    let packed = gzip(b"a\n1\n");
    assert_eq!(csv(&packed, CsvOptions::new()).unwrap().values(), &Tensor::new([[1.0]]));
    assert_eq!(csv(&packed[..packed.len() - 1], CsvOptions::new()).unwrap_err().code(), Code::DataLoss);
    assert_says(csv(b"PK\x03\x04\x14\0\x9c", CsvOptions::new()).unwrap_err(), &["workbook", "archive"]);
}
