//! IDX files.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use gradtape::data::{read_idx, read_mnist};
use gradtape::prelude::*;

use crate::{assert_says, put};

fn idx(kind: u8, shape: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, kind, shape.len() as u8].into_iter().chain(sizes).chain(values.iter().copied()).collect()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn idx_has_six_types_gzipped_or_not() {
    let cases = [
        (idx(0x08, &[2, 1], &[1, 255]), Tensor::new([[1u8], [255]])),
        (idx(0x09, &[1], &[255]), Tensor::new([-1i32])),
        (idx(0x0b, &[1], &[255, 0]), Tensor::new([-256i32])),
        (idx(0x0c, &[], &[0, 1, 0, 2]), Tensor::new(65538i32)),
        (idx(0x0d, &[1], &[0x3f, 0xc0, 0, 0]), Tensor::new([1.5f32])),
        (idx(0x0e, &[1], &[0xc0, 4, 0, 0, 0, 0, 0, 0]), Tensor::new([-2.5])),
    ];
    for (bytes, expected) in cases {
        assert_eq!(read_idx(put("mem://types", &bytes)).unwrap(), expected);
        assert_eq!(read_idx(put("mem://types", &gzip(&bytes))).unwrap(), expected);
    }
}

#[test]
fn a_damaged_idx_file_is_named() {
    let whole = idx(0x08, &[2, 3], &[1, 2, 3, 4, 5, 6]);
    let refused = |bytes: &[u8], code, reason| {
        let error = read_idx(put("mem://damaged.idx", bytes)).unwrap_err();
        assert_eq!(error.code(), code, "{error}");
        assert_says(error, &["mem://damaged.idx", reason]);
    };
    for bytes in [whole.clone(), gzip(&whole)] {
        (0..bytes.len()).for_each(|len| refused(&bytes[..len], Code::DataLoss, "truncated"));
    }
    let mut flipped = gzip(&whole);
    *flipped.iter_mut().nth_back(6).unwrap() ^= 1;
    refused(&flipped, Code::DataLoss, "checksum");
    refused(&[&whole[..], &[0]].concat(), Code::DataLoss, "more than");
    refused(&idx(0x08, &[u32::MAX; 3], &[]), Code::DataLoss, "impossible shape");
    refused(&idx(0x08, &[1 << 30, 1 << 20], &[]), Code::DataLoss, "truncated");
    refused(b"<!DOCTYPE html>", Code::InvalidArgument, "not an IDX file");
}

#[test]
fn mnist_folders_are_read_by_their_usual_names_and_must_agree() {
    let (images, labels) = (idx(0x08, &[2, 1, 2], &[1, 2, 3, 4]), idx(0x08, &[2], &[7, 9]));
    let file = |name: &str, bytes: &[u8]| put(&format!("mem://mnist/{name}"), bytes).to_owned();
    file("emnist-digits-train-images-idx3-ubyte.gz", &gzip(&images));
    file("train-labels.idx1-ubyte", &labels);
    file("train-labels-idx1-ubyte/train-labels-idx1-ubyte", &labels);
    file("._train-labels.idx1-ubyte", b"left by macOS");
    file("t10k-images-idx3-ubyte", &images);
    assert_says(read_mnist("mem://mnist").unwrap_err(), &["mem://mnist/t10k-labels-idx1-ubyte", "no such file"]);

    file("t10k-labels-idx1-ubyte", &labels);
    let (train, test) = read_mnist("mem://mnist").unwrap();
    assert_eq!(train.tensors(), &[Tensor::new([[[1u8, 2]], [[3, 4]]]), Tensor::new([7i64, 9])]);
    assert_eq!(train.tensors(), test.tensors());

    let mismatches = [
        (idx(0x08, &[1, 1, 2], &[1, 2]), "has 1 images, but mem://mnist/t10k-labels-idx1-ubyte has 2 labels"),
        (idx(0x08, &[2, 2, 1], &[1, 2, 3, 4]), "of [2, 1]"),
        (labels, "expected images"),
    ];
    for (bytes, reason) in mismatches {
        let path = file("t10k-images-idx3-ubyte", &bytes);
        assert_says(read_mnist("mem://mnist").unwrap_err(), &[&path, reason]);
    }
    file("emnist-letters-train-images-idx3-ubyte", &images);
    assert_says(read_mnist("mem://mnist").unwrap_err(), &["several datasets", "emnist-letters"]);
}
