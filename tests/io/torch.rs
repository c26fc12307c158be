//! Files of `torch.save`, and the integers that are widened in any format.

use std::collections::BTreeMap;

use gradtape::io::{TensorFile, fs};
use gradtape::{Code, DType, Tensor};

use crate::{assert_fails, fixture, put, ramp, read_all, safetensors, samples};

#[test]
fn a_checkpoint_in_each_format_gives_its_tensors_numbers_and_text() {
    let cube = ramp(&[2, 3, 4], DType::F32);
    let others = [
        ("views.whole", cube.clone()),
        ("views.turned", cube.permute([2, 0, 1])),
        ("views.cut", Tensor::new([[14f32, 15.0, 16.0], [22.0, 23.0, 24.0]])),
        ("views.repeated", cube.at((0, 0)).broadcast_to([2, 4])),
        ("epoch", Tensor::new(3i64)),
        ("groups.0.lr", Tensor::new(0.5)),
        ("groups.0.betas.0", Tensor::new(0.25)),
        ("groups.0.betas.1", Tensor::new(-1i64 << 40)),
        ("groups.0.amsgrad", Tensor::new(true)),
        ("best", Tensor::new(1.5f32)),
        ("counts", ramp(&[2, 3], DType::I64)),
        ("narrow", Tensor::new([-3, 300])),
    ];
    let model = samples().into_iter().map(|(name, tensor)| (format!("model.{name}"), tensor));
    let expected: BTreeMap<_, _> = model.chain(others.map(|(name, tensor)| (name.into(), tensor))).collect();
    for name in ["checkpoint.pt", "protocol4.pt", "stream.pt"] {
        let file = TensorFile::open(fixture("torch").join(name)).unwrap().widen_integers(true);
        assert_eq!(file.read_all().unwrap(), expected, "{name}");
        assert_eq!(Vec::from_iter(file.metadata().clone()), [("name".into(), "modèle".into())]);
    }
    assert_eq!(read_all(fixture("torch/alone.pt")).unwrap()["alone"], cube);
}

#[test]
fn shards_open_by_any_of_their_paths() {
    for name in ["", "pytorch_model.bin", "pytorch_model.bin.index.json"] {
        assert_eq!(read_all(fixture("torch/sharded").join(name)).unwrap(), samples());
    }
}

#[test]
fn a_class_is_refused_by_name() {
    assert_fails(read_all(fixture("torch/class.pt")), Code::Unimplemented, &["`argparse.Namespace`", "state_dict"]);
}

/// A file of the older format, with this pickle and one storage of two floats.
fn stream(pickle: &[u8]) -> gradtape::Result<BTreeMap<String, Tensor>> {
    let start: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.";
    let storage: &[u8] = b"(Nctorch\nFloatStorage\nU\x01kNK\x02tQ0";
    let data = [&b"]U\x01ka."[..], &2u64.to_le_bytes(), &[0; 8]].concat();
    let path = format!("mem://{:?}/x.pt", std::thread::current().id());
    put(&path, &[start, storage, pickle, b".", &data].concat());
    read_all(path)
}

#[test]
fn impossible_pickles_are_refused_quickly() {
    let tensor = |layout: &[u8]| {
        [b"ctorch._utils\n_rebuild_tensor_v2\n((Nctorch\nFloatStorage\nU\x01kNK\x02tQ", layout, b"tR"].concat()
    };
    assert_eq!(stream(&tensor(b"K\x01K\x01\x85K\x01\x85")).unwrap()["x"], Tensor::new([0f32]));
    let doubling = [&b"]q\0"[..], &b"0h\0h\0\x86q\0".repeat(60)].concat();
    let copies = [&b"ctorch\nSize\nq\0("[..], &[b'N'; 900], b"t\x85q\x01", &b"h\0h\x01R".repeat(900)].concat();
    for (pickle, reason) in [
        (tensor(b"K\x01K\x02\x85K\x01\x85"), "outside its storage"),
        (tensor(b"K\0K\x03\x85\x8a\x08\xff\xff\xff\xff\xff\xff\xff\x7f\x85"), "outside its storage"),
        (tensor(b"K\0K\x02\x85J\xff\xff\xff\xff\x85"), "a size"),
        (tensor(b"K\0J\xff\xff\xff\x7f\x85K\0\x85"), "expanded by more than"),
        (b"]q\0h\0a".to_vec(), "nest deeper"),
        (doubling, "unfold"),
        (copies, "what the pickle builds"),
        (b"X\xff\xff\xff\x7f".to_vec(), "the limit is 100000000"),
        (b"X\xff\xff\xff\0".to_vec(), "truncated"),
    ] {
        assert_fails(stream(&pickle), Code::DataLoss, &[reason]);
    }
}

#[test]
fn the_older_format_survives_damage_though_it_has_no_checksums() {
    let whole = fs::read(fixture("torch/stream.pt")).unwrap();
    for at in (0..whole.len()).step_by(7) {
        put("mem://torch/cut.pt", &whole[..at]);
        assert_fails(read_all("mem://torch/cut.pt"), Code::DataLoss, &["cut.pt"]);
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 8);
        put("mem://torch/flipped.pt", &flipped);
        let code = read_all("mem://torch/flipped.pt").err().map(|error| error.code());
        assert!(matches!(code, None | Some(Code::DataLoss | Code::Unimplemented)), "byte {at}: {code:?}");
    }
}

#[test]
fn integers_are_widened_on_request_and_exactly() {
    for (path, name) in [("stored.npz", "int16"), ("checkpoints", "int16/.ATTRIBUTES/VARIABLE_VALUE")] {
        let file = TensorFile::open(fixture(path)).unwrap();
        assert_fails(file.read(name), Code::Unimplemented, &["int16", "as i32", "widen_integers"]);
        assert_eq!(file.widen_integers(true).read(name).unwrap(), Tensor::new([1, 2]));
    }
    let read = |dtype: &str, size: usize| {
        let header = format!(r#"{{"x":{{"dtype":"{dtype}","shape":[],"data_offsets":[0,{size}]}}}}"#);
        put("mem://widened", &safetensors(&header, &vec![0xff; size]));
        TensorFile::open("mem://widened")?.widen_integers(true).read("x")
    };
    let expected = [Tensor::new(-1), Tensor::new(-1), Tensor::new(65535), Tensor::new(i64::from(u32::MAX))];
    assert_eq!(
        [("I8", 1), ("I16", 2), ("U16", 2), ("U32", 4)].map(|(dtype, size)| read(dtype, size).unwrap()),
        expected
    );
    assert_fails(read("U64", 8), Code::OutOfRange, &["\"x\"", &u64::MAX.to_string()]);
    assert_fails(read("U32", 3), Code::DataLoss, &["takes 4 bytes"]);
}
