//! Truncated, corrupt and impossible files.

use std::path::Path;

use gradtape::io::{Metadata, fs, write_npz_compressed, write_safetensors};
use gradtape::{Code, Tensor};
use proptest::prelude::any;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::{assert_fails, copy_folder, fixture, numpy_samples, put, read_all, safetensors, samples};

/// Damages one file of `folder` at a time. What can still be read must be right, where the format can tell.
fn survives_damage(folder: &str, has_checksums: bool) {
    let names = fs::list(folder).unwrap();
    let intact = read_all(folder).unwrap();
    let config = Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let damage = (any::<Index>(), any::<Index>(), proptest::option::weighted(0.8, 1..=255u8));
    let outcome = TestRunner::new(config).run(&damage, |(file, position, flip)| {
        let path = Path::new(folder).join(file.get(&names));
        let original = fs::read(&path).unwrap();
        let (mut bytes, position) = (original.clone(), position.index(original.len()));
        match flip {
            Some(bits) => bytes[position] ^= bits,
            None => bytes.truncate(position),
        }
        put(&path, &bytes);
        let outcome = read_all(folder);
        put(&path, &original);
        match outcome {
            Err(error) => assert!(error.code() == Code::DataLoss && error.message().starts_with(folder), "{error:?}"),
            Ok(tensors) if flip.is_none() => assert_eq!(tensors, intact),
            // No checksum covers a name in safetensors.
            Ok(tensors) if has_checksums => assert!(tensors.iter().all(|(name, tensor)| match intact.get(name) {
                Some(expected) => tensor == expected,
                None => names[0].ends_with("safetensors") && intact.values().any(|expected| tensor == expected),
            })),
            Ok(tensors) => assert!(tensors.len() <= intact.len()),
        }
        Ok(())
    });
    outcome.unwrap();
}

fn copy_of(name: &str) -> String {
    let folder = format!("mem://damage/{name}");
    match fs::read(fixture(name)) {
        Ok(bytes) => put(format!("{folder}/{name}"), &bytes),
        Err(_) => copy_folder(fixture(name), &folder),
    }
    folder
}

#[test]
fn damaged_numpy_files() {
    survives_damage(&copy_of("plain.npy"), false);
    survives_damage(&copy_of("stored.npz"), true);
    survives_damage(&copy_of("big_endian_fortran.npz"), true);
    write_npz_compressed("mem://damage/our_npz/x.npz", numpy_samples()).unwrap();
    survives_damage("mem://damage/our_npz", true);
}

#[test]
fn damaged_safetensors() {
    survives_damage(&copy_of("torch.safetensors"), false);
    survives_damage(&copy_of("sharded"), false);
    write_safetensors("mem://damage/ours/x.safetensors", samples(), &Metadata::new()).unwrap();
    survives_damage("mem://damage/ours", true);
}

#[test]
fn damaged_torch_files() {
    for name in ["checkpoint.pt", "alone.pt"] {
        put(format!("mem://damage/{name}/x.pt"), &fs::read(fixture("torch").join(name)).unwrap());
        survives_damage(&format!("mem://damage/{name}"), true);
    }
}

#[test]
fn damaged_checkpoints() {
    for name in ["sliced", "max_shard_size", "keras/checkpoint"] {
        survives_damage(&copy_of(name), true);
    }
}

#[test]
fn a_bad_checksum_names_the_file_and_the_tensor() {
    copy_folder(fixture("sliced"), "mem://flipped");
    write_safetensors("mem://flipped/ours", [("w", Tensor::new([1.0, 2.0]))], &Metadata::new()).unwrap();
    for (file, path, tensor) in [("ckpt.data-00002-of-00003", "ckpt", "\"long\""), ("ours", "ours", "\"w\"")] {
        let mut bytes = fs::read(format!("mem://flipped/{file}")).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        put(format!("mem://flipped/{file}"), &bytes);
        assert_fails(read_all(format!("mem://flipped/{path}")), Code::DataLoss, &[file, tensor, "checksum"]);
    }
}

#[track_caller]
fn assert_refused(name: &str, bytes: &[u8], reason: &str) {
    put(format!("mem://impossible/{name}"), bytes);
    assert_fails(read_all(format!("mem://impossible/{name}")), Code::DataLoss, &[name, reason]);
}

#[test]
fn impossible_safetensors_headers() {
    let tensor = |dtype, shape, offsets| format!(r#"{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}"#);
    let one = |dtype, shape, offsets| format!(r#"{{"w":{}}}"#, tensor(dtype, shape, offsets));
    for (header, reason) in [
        (one("U8", "[1000000000000]", "[0,1000000000000]"), "truncated"),
        (one("U8", "[1000000000000]", "[0,4]"), "takes 1000000000000 bytes"),
        (one("F32", "[4611686018427387905]", "[0,4]"), "too large"),
        (one("F32", "[0,4294967296,4294967296]", "[0,0]"), "too large"),
        (one("U8", "[-4]", "[0,4]"), "shape"),
        (one("U8", "[4]", "[4,0]"), "data_offsets"),
        (one("U8", "[2]", "[0,2]"), "belong to no tensor"),
        (format!(r#"{{"a":{0},"b":{0}}}"#, tensor("U8", "[4]", "[0,4]")), "ends at 4"),
        (format!(r#"{{"a":{}"#, "[".repeat(100_000)), "recursion limit"),
    ] {
        assert_refused("x.safetensors", &safetensors(&header, &[0, 1, 2, 3]), reason);
    }
    assert_refused("x.safetensors", &[0xff; 16], "the limit is 100000000");
}

#[test]
fn an_index_cannot_name_files_outside_its_folder() {
    for shard in ["../x.safetensors", "/x.safetensors", ""] {
        assert_refused("x.json", format!(r#"{{"weight_map":{{"w":"{shard}"}}}}"#).as_bytes(), "index's folder");
    }
    assert_refused("x.json", br#"{"weight_map":{"w":"gone"}}"#, "gone is missing");
    assert_refused("x.json", br#"{"architecture":"resnet18"}"#, "weight_map");
}

#[test]
fn impossible_npy_headers() {
    let npy = |shape: &str| {
        let text = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}");
        [b"\x93NUMPY\x02\0", &(text.len() as u32).to_le_bytes()[..], text.as_bytes(), &[0; 8]].concat()
    };
    assert_refused("x.npy", &npy("(1000000, 1000000)"), "takes 4000000000000 bytes");
    assert_refused("x.npy", &npy("(1,)"), "takes 4 bytes, but has 8");
    assert_refused("x.npy", &npy("(-2,)"), "malformed");
    assert_refused("x.npy", &npy(&"(".repeat(100_000)), "malformed");
    assert_refused("x.npy", &npy(&format!("({}2)", "1,".repeat(64))), "rank is 65");
    assert_refused("x.npy", b"\x93NUMPY\x02\0\xff\xff\xff\xff", "limit");
    put("mem://python2.npy", &npy("(2L, 1L)"));
    assert_eq!(read_all("mem://python2.npy").unwrap()["python2"], Tensor::new([[0f32], [0.0]]));
}

#[test]
fn other_kinds_of_file_get_advice() {
    assert_refused("model.safetensors", b"version https://git-lfs.github.com/spec/v1\noid sha256:", "git lfs pull");
    assert_refused("model.h5", b"\x89HDF\r\n\x1a\n", "tf.train.Checkpoint");
    assert_refused("notes.txt", b"some text", "not safetensors");
    assert_refused("nothing.npy", b"", "empty");
}

#[test]
fn any_byte_but_zero_is_true() {
    let expected = Tensor::new([false, true, true]);
    gradtape::io::write_npy("mem://mask.npy", &expected).unwrap();
    let npy = fs::read("mem://mask.npy").unwrap();
    put("mem://mask.npy", &[&npy[..npy.len() - 2], &[255, 2]].concat());
    let header = r#"{"mask":{"dtype":"BOOL","shape":[3],"data_offsets":[0,3]}}"#;
    put("mem://mask.safetensors", &safetensors(header, &[0, 255, 2]));
    assert!(
        ["mem://mask.npy", "mem://mask.safetensors"].iter().all(|path| read_all(path).unwrap()["mask"] == expected)
    );
}

#[test]
fn a_member_of_an_unknown_dtype_hides_no_other() {
    gradtape::io::write_npz("mem://odd.npz", [("odd", Tensor::new([1u8])), ("w", Tensor::new([1.0]))]).unwrap();
    let whole = fs::read("mem://odd.npz").unwrap();
    let find = |bytes: &[u8], text: &[u8]| bytes.windows(text.len()).position(|window| window == text);
    let crc = |bytes: &[u8]| {
        let mut crc = flate2::Crc::new();
        crc.update(&bytes[find(bytes, b"\x93NUMPY").unwrap()..find(bytes, b"\n\x01").unwrap() + 2]);
        crc.sum().to_le_bytes()
    };
    for (descr, name) in [(b"<f1", "float8"), (b"<W1", "unknown <W1")] {
        let mut bytes = whole.clone();
        bytes[find(&whole, b"|u1").unwrap()..][..3].copy_from_slice(descr);
        if name != "float8" {
            assert_refused("odd.npz", &bytes, "checksum");
        }
        let (old, new) = (crc(&whole), crc(&bytes));
        while let Some(at) = find(&bytes, &old) {
            bytes[at..][..4].copy_from_slice(&new);
        }
        put("mem://odd.npz", &bytes);
        let file = gradtape::io::TensorFile::open("mem://odd.npz").unwrap();
        assert_eq!(file.entries()[0].to_string(), format!("odd {name} [1]"));
        assert_eq!(file.read_all().unwrap().into_keys().collect::<Vec<_>>(), ["w"]);
    }
}
