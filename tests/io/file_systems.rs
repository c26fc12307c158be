//! Schemes, atomic writes, and file systems that are slow, full or large.

use std::io::{Seek, SeekFrom, Write};

use gradtape::io::fs::{self, MemoryFileSystem};
use gradtape::io::{
    Metadata, TensorFile, write_npz, write_npz_compressed, write_safetensors, write_sharded_safetensors,
};
use gradtape::{Code, DType, Error};

use crate::mock::Awkward;
use crate::{assert_fails, copy_folder, fixture, numpy_samples, put, ramp, read_all, safetensors, samples, scratch};

#[test]
fn the_built_in_file_systems_behave_alike() {
    let local = |name| scratch(name).display().to_string();
    for root in [local("plain"), format!("FILE://{}", local("uri")), "mem://alike".into()] {
        for name in ["b", "a/deep/x", "a/y", "a.txt", "b"] {
            put(format!("{root}/{name}"), name.as_bytes());
        }
        assert_eq!(fs::list(&root).unwrap(), ["a", "a.txt", "b"]);
        assert_eq!(fs::list(format!("{root}/a/")).unwrap(), ["deep", "y"]);
        assert_eq!(fs::read(format!("{root}/a/deep/x")).unwrap(), b"a/deep/x");
        assert!(fs::list(format!("{root}/b")).is_err() && fs::read(format!("{root}/a")).is_err());

        fs::remove(format!("{root}/b")).unwrap();
        assert_fails(fs::read(format!("{root}/b")), Code::NotFound, &[&format!("{root}/b")]);
        assert_fails(fs::remove(format!("{root}/b")), Code::NotFound, &[]);
        assert_fails(fs::list(format!("{root}/none")), Code::NotFound, &[]);
    }
}

#[test]
fn schemes_are_checked() {
    assert_fails(fs::register("MEM", MemoryFileSystem::new()), Code::AlreadyExists, &["MEM://"]);
    assert_fails(fs::register("a://", MemoryFileSystem::new()), Code::InvalidArgument, &["scheme"]);
    assert_fails(TensorFile::open("nowhere://x"), Code::Unimplemented, &["nowhere://x", "register"]);
}

#[test]
fn short_and_interrupted_reads_and_writes_lose_nothing() {
    Awkward::register("slow");
    for folder in ["sharded", "sliced", "checkpoints"] {
        copy_folder(fixture(folder), format!("slow://{folder}"));
        assert_eq!(read_all(format!("slow://{folder}")).unwrap(), read_all(fixture(folder)).unwrap());
    }
    write_safetensors("slow://x.safetensors", samples(), &Metadata::new()).unwrap();
    assert_eq!(read_all("slow://x.safetensors").unwrap(), samples());

    // Too random to compress into one buffer.
    let noise: Vec<i64> = (0..10_000i64).map(|i| i.wrapping_mul(i).wrapping_mul(0x1e37_79b9_7f4a_7c15)).collect();
    let mut arrays = numpy_samples();
    arrays.insert("noise".into(), noise.into());
    write_npz("slow://stored.npz", &arrays).unwrap();
    write_npz_compressed("slow://compressed.npz", &arrays).unwrap();
    assert_eq!(read_all("slow://stored.npz").unwrap(), arrays);
    assert_eq!(read_all("slow://compressed.npz").unwrap(), arrays);
}

#[test]
fn a_file_is_synced_before_it_is_renamed() {
    let disk = Awkward::register("ordered");
    put("ordered://x", b"contents");
    assert_eq!(*disk.calls.lock().unwrap(), ["create", "sync", "rename"]);
}

#[test]
fn a_full_disk_is_an_error_and_leaves_the_old_files() {
    let disk = Awkward::register("full");
    let none = Metadata::new();
    type Tensors = [(&'static str, gradtape::Tensor); 2];
    type Writer<'a> = &'a dyn Fn(&str, Tensors) -> gradtape::Result<()>;
    let writers: [Writer; 3] = [
        &|folder, tensors| write_safetensors(format!("{folder}/x.safetensors"), tensors, &none),
        &|folder, tensors| write_sharded_safetensors(format!("{folder}/x.safetensors"), tensors, &none, 1),
        &|folder, tensors| write_npz_compressed(format!("{folder}/x.npz"), tensors),
    ];
    let tensors = |dtype| [("a", ramp(&[9], dtype)), ("b", ramp(&[9], dtype))];
    for (index, write) in writers.iter().enumerate() {
        let folder = format!("full://{index}");
        disk.set_room(None);
        write(&folder, tensors(DType::F32)).unwrap();
        let before = (fs::list(&folder).unwrap(), read_all(&folder).unwrap());
        for room in (0..).step_by(23) {
            disk.set_room(Some(room));
            let outcome = write(&folder, tensors(DType::I64));
            if outcome.is_ok() {
                assert!(room > 200 && read_all(&folder).unwrap()["b"] == ramp(&[9], DType::I64));
                break;
            }
            assert_fails(outcome, Code::ResourceExhausted, &[&folder]);
            assert_eq!((fs::list(&folder).unwrap(), read_all(&folder).unwrap()), before);
        }
    }
}

#[test]
fn a_writer_that_fails_leaves_the_old_file() {
    let folder = scratch("failing");
    put(folder.join("x"), b"old");
    let outcome = fs::write_atomic(folder.join("x"), |file| {
        file.write_all(&[0; 100_000])?;
        Err(Error::new(Code::Aborted, "changed my mind"))
    });
    assert_fails(outcome, Code::Aborted, &["changed my mind"]);
    assert_eq!(fs::list(&folder).unwrap(), ["x"]);
    assert_eq!(fs::read(folder.join("x")).unwrap(), b"old");
}

#[test]
fn an_open_file_is_unaffected_by_its_replacement() {
    for path in [scratch("replaced").join("x.safetensors"), "mem://replaced.safetensors".into()] {
        write_safetensors(&path, samples(), &Metadata::new()).unwrap();
        let file = TensorFile::open(&path).unwrap();
        put(&path, b"something else");
        assert_eq!(file.read_all().unwrap(), samples());
    }
}

#[cfg(unix)]
#[test]
fn a_private_file_stays_private() {
    use std::os::unix::fs::PermissionsExt;
    let path = scratch("private").join("x");
    put(&path, b"old");
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    put(&path, b"new");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[cfg(unix)]
#[test]
fn only_a_regular_file_is_replaced() {
    let folder = scratch("special");
    assert!(std::process::Command::new("mkfifo").arg(folder.join("pipe")).status().unwrap().success());
    assert_fails(fs::write_atomic(folder.join("pipe"), |_| Ok(())), Code::InvalidArgument, &["a pipe"]);
    assert!(fs::list(&folder).unwrap() == ["pipe"] && !folder.join("pipe").is_file());
}

#[cfg(unix)] // Elsewhere the hole would take room.
#[test]
fn a_tensor_past_4_gib_is_read() {
    let hole = 5u64 << 30;
    let header = format!(
        r#"{{"hole":{{"dtype":"U8","shape":[{hole}],"data_offsets":[0,{hole}]}},
            "last":{{"dtype":"U8","shape":[3],"data_offsets":[{hole},{}]}}}}"#,
        hole + 3
    );
    let path = scratch("large").join("x.safetensors");
    let mut file = std::fs::File::create(&path).unwrap();
    file.write_all(&safetensors(&header, &[])).unwrap();
    file.seek(SeekFrom::Current(hole as i64)).unwrap();
    file.write_all(&[7, 8, 9]).unwrap();
    let last = TensorFile::open(&path).and_then(|file| file.read("last"));
    fs::remove(path).unwrap();
    assert_eq!(last.unwrap().to_vec::<u8>(), [7, 8, 9]);
}

#[test]
fn a_rename_that_fails_among_shards_leaves_the_old_ones() {
    let disk = Awkward::register("renames");
    let save = |dtype| {
        let tensors = [("a", ramp(&[2], dtype)), ("b", ramp(&[2], dtype))];
        write_sharded_safetensors("renames://run/x.safetensors", tensors, &Metadata::new(), 1)
    };
    let state = || (fs::list("renames://run").unwrap(), read_all("renames://run").unwrap());
    save(DType::F32).unwrap();
    let before = state();
    for count in 0..6 {
        *disk.failing_rename.lock().unwrap() = Some(count);
        assert_fails(save(DType::I64), Code::PermissionDenied, &["renames://run"]);
        assert_eq!(state(), before);
    }
    save(DType::I64).unwrap();
    assert_eq!((state().0, state().1["a"].dtype()), (before.0, DType::I64));
}
