//! Files that we write.

use gradtape::io::{
    Metadata, TensorFile, fs, read_npy, write_npy, write_npz, write_npz_compressed, write_safetensors,
    write_sharded_safetensors,
};
use gradtape::{Code, DType, Tensor};

use crate::{assert_fails, fixture, numpy_samples, ramp, read_all, samples};

#[test]
fn npy_has_the_bytes_that_numpy_writes() {
    write_npy("mem://plain.npy", &ramp(&[2, 3, 4], DType::F32)).unwrap();
    assert_eq!(fs::read("mem://plain.npy").unwrap(), fs::read(fixture("plain.npy")).unwrap());
}

#[test]
fn views_and_odd_names_survive() {
    let mut tensors = numpy_samples();
    tensors.insert("dense/kernel".into(), ramp(&[3, 4], DType::F64).transpose(0, 1));
    tensors.insert("a \"é\"\n.npy".into(), ramp(&[3], DType::I32).broadcast_to([2, 3]));
    for name in ["", "/rooted", "a//b", "../up", "back\\slash", "kernel:0", "__MACOSX/x", "vector"] {
        tensors.insert(name.into(), ramp(&[4], DType::U8));
    }
    write_npz("mem://odd/stored", &tensors).unwrap();
    write_npz_compressed("mem://odd/compressed", &tensors).unwrap();
    write_safetensors("mem://odd/safetensors", &tensors, &Metadata::new()).unwrap();
    for name in ["stored", "compressed", "safetensors"] {
        assert_eq!(read_all(format!("mem://odd/{name}")).unwrap(), tensors, "{name}");
    }
    for tensor in tensors.values() {
        write_npy("mem://odd/one", tensor).unwrap();
        assert_eq!(&read_npy("mem://odd/one").unwrap(), tensor);
    }
    let listing = format!("{:?}", TensorFile::open("mem://odd/safetensors").unwrap());
    assert!(listing.contains(r#"a "é"\n.npy i32 [2, 3]"#), "{listing}");
}

#[test]
fn every_bit_of_a_float_survives() {
    let bits = [0x7fc0_1234, 0xff80_0000, 0x8000_0000, 1];
    write_safetensors("mem://bits", [("x", Tensor::new(bits.map(f32::from_bits)))], &Metadata::new()).unwrap();
    assert!(read_all("mem://bits").unwrap()["x"].to_vec().into_iter().map(f32::to_bits).eq(bits));
}

#[test]
fn safetensors_are_the_same_bytes_in_any_order() {
    let metadata = Metadata::from([("z".into(), "\"\\\0".into()), ("a".into(), String::new())]);
    write_safetensors("mem://order/forward", samples(), &metadata).unwrap();
    write_safetensors("mem://order/backward", samples().iter().rev(), &metadata).unwrap();
    assert_eq!(fs::read("mem://order/forward").unwrap(), fs::read("mem://order/backward").unwrap());
    assert_eq!(TensorFile::open("mem://order/forward").unwrap().metadata(), &metadata);
}

#[test]
fn shards_respect_their_limit() {
    let tensors = [("a", 4), ("b", 6), ("c", 1), ("d", 30), ("e", 2)].map(|(name, n)| (name, ramp(&[n], DType::U8)));
    let metadata = Metadata::from([("step".into(), "7".into())]);
    write_sharded_safetensors("mem://shards/model.safetensors", tensors.clone(), &metadata, 10).unwrap();
    let names = |file| read_all(format!("mem://shards/{file}")).unwrap().into_keys().collect::<String>();
    assert_eq!(fs::list("mem://shards").unwrap().iter().map(names).collect::<Vec<_>>(), ["ab", "c", "d", "e", "abcde"]);
    let file = TensorFile::open("mem://shards").unwrap();
    assert_eq!((file.metadata(), &file.read("d").unwrap()), (&metadata, &tensors[3].1));
}

#[test]
fn a_file_may_hold_no_tensors() {
    let none: [(&str, &Tensor); 0] = [];
    write_npz("mem://none/a", none).unwrap();
    write_safetensors("mem://none/b", none, &Metadata::new()).unwrap();
    write_sharded_safetensors("mem://none/c", none, &Metadata::new(), 1).unwrap();
    for name in ["a", "b", "c.safetensors.index.json"] {
        assert!(read_all(format!("mem://none/{name}")).unwrap().is_empty());
    }
}

#[test]
fn what_a_format_cannot_hold_is_refused() {
    let (path, x) = ("mem://refused/x", Tensor::new(1.0));
    assert_fails(write_npz(path, samples()), Code::InvalidArgument, &["\"bf16\"", "cast"]);
    assert_fails(write_npz(path, [("w", &x), ("w", &x)]), Code::InvalidArgument, &["two tensors", "\"w\""]);
    assert_fails(write_npz(path, [("w\0", &x)]), Code::InvalidArgument, &["name"]);
    let reserved = write_safetensors(path, [("__metadata__", &x)], &Metadata::new());
    assert_fails(reserved, Code::InvalidArgument, &["reserves"]);
    let deep = write_safetensors(path, [("deep", ramp(&[1; 65], DType::U8))], &Metadata::new());
    assert_fails(deep, Code::InvalidArgument, &["\"deep\"", "rank is 65"]);
    assert_fails(fs::list("mem://refused"), Code::NotFound, &[]);
}

#[test]
fn a_path_holds_what_was_last_written_to_it_whole_or_in_shards() {
    let path = "mem://replaced/model.safetensors";
    crate::put("mem://replaced/notes.txt", b"kept");
    for (value, (shard_bytes, files)) in (0..).zip([(None, 1), (Some(4), 4), (Some(8), 3), (None, 1), (Some(99), 2)]) {
        let tensors = ["a", "b", "c"].map(|name| (name, Tensor::new(value)));
        match shard_bytes {
            Some(bytes) => write_sharded_safetensors(path, tensors, &Metadata::new(), bytes).unwrap(),
            None => write_safetensors(path, tensors, &Metadata::new()).unwrap(),
        }
        assert!([path, "mem://replaced"].iter().all(|path| read_all(path).unwrap()["c"] == Tensor::new(value)));
        assert_eq!(fs::list("mem://replaced").unwrap().len(), files + 1);
    }
}
