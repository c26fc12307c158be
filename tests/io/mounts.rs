//! The local disk, on a mount that refuses some calls. These functions take the place of the C library's.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint};

use gradtape::io::{EventWriter, Metadata, fs, write_safetensors, write_sharded_safetensors};
use gradtape::{Code, Tensor};

use crate::{assert_fails, read_all, scratch};

const EPERM: c_int = 1;
const EIO: c_int = 5;
const EINVAL: c_int = 22;
const ENOSYS: c_int = 38;
const ENOTSUP: c_int = 95;
const AT_FDCWD: c_int = -100;

thread_local! {
    static CHMOD_ERROR: Cell<c_int> = const { Cell::new(0) };
    static FSYNC_ERROR: Cell<c_int> = const { Cell::new(0) };
}

unsafe extern "C" {
    safe fn __errno_location() -> &'static Cell<c_int>;
    safe fn fdatasync(file: c_int) -> c_int;
    fn fchmodat(folder: c_int, path: *const c_char, mode: c_uint, flags: c_int) -> c_int;
}

fn fail(error: c_int) -> c_int {
    __errno_location().set(error);
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn chmod(path: *const c_char, mode: c_uint) -> c_int {
    match CHMOD_ERROR.get() {
        // SAFETY: the caller's path is passed on as it came.
        0 => unsafe { fchmodat(AT_FDCWD, path, mode, 0) },
        error => fail(error),
    }
}

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    match FSYNC_ERROR.get() {
        0 => fdatasync(file),
        error => fail(error),
    }
}

#[test]
fn a_save_needs_neither_chmod_nor_fsync_but_notices_a_failed_write() {
    let folder = scratch("mount");
    let paths = ["whole", "sharded"].map(|name| folder.join(name).join("x.safetensors"));
    let save = |value: i32| {
        let tensors = [("a", Tensor::new(value)), ("b", Tensor::new(value))];
        write_safetensors(&paths[0], tensors.clone(), &Metadata::new())?;
        write_sharded_safetensors(&paths[1], tensors, &Metadata::new(), 1)
    };
    save(0).unwrap();
    for (value, (chmod, fsync)) in (1..).zip([(EPERM, 0), (ENOTSUP, ENOTSUP), (0, EINVAL), (ENOSYS, ENOSYS)]) {
        CHMOD_ERROR.set(chmod);
        FSYNC_ERROR.set(fsync);
        save(value).and(EventWriter::create(folder.join("run")).unwrap().sync()).unwrap();
        assert!(paths.iter().all(|path| read_all(path).unwrap()["b"] == Tensor::new(value)));
        assert_eq!(fs::list(folder.join("sharded")).unwrap().len(), 3);
    }
    for (chmod, fsync) in [(0, EIO), (EIO, 0)] {
        CHMOD_ERROR.set(chmod);
        FSYNC_ERROR.set(fsync);
        assert_fails(save(9), Code::Unknown, &["os error 5"]);
        assert_eq!(read_all(&paths[0]).unwrap()["b"], Tensor::new(4));
    }
}
