//! DLPack, against a lender made here.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use gradtape::io::dlpack::{
    self, DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor,
};
use gradtape::{Code, DType, Result, Tensor, Variable};

use crate::{DTYPES, assert_fails, ramp, samples};

static VALUES: [f32; 8] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];

fn view(shape: &'static [i64], strides: Option<&'static [i64]>, byte_offset: u64) -> DLTensor {
    DLTensor {
        data: VALUES.as_ptr().cast_mut().cast(),
        device: DLDevice::CPU,
        ndim: shape.len() as i32,
        dtype: DLDataType { code: 2, bits: 32, lanes: 1 },
        shape: if shape.is_empty() { null_mut() } else { shape.as_ptr().cast_mut() },
        strides: strides.map_or(null_mut(), |strides| strides.as_ptr().cast_mut()),
        byte_offset,
    }
}

/// Imports `dl_tensor` under a major version, 0 for legacy, and checks when the deleter runs.
fn with_import(major: u32, dl_tensor: DLTensor, check: impl FnOnce(Result<&Tensor>)) {
    macro_rules! counting_deleter {
        ($managed:ty) => {{
            unsafe extern "C" fn delete(managed: *mut $managed) {
                // SAFETY: the box and the counter are made below.
                unsafe { (*Box::from_raw(managed).manager_ctx.cast::<AtomicUsize>()).fetch_add(1, SeqCst) };
            }
            Some(delete)
        }};
    }
    let deleted = AtomicUsize::new(0);
    let manager_ctx = (&raw const deleted).cast_mut().cast();
    let imported = if major == 0 {
        let managed = DLManagedTensor { dl_tensor, manager_ctx, deleter: counting_deleter!(DLManagedTensor) };
        // SAFETY: it is valid, and over static values.
        unsafe { dlpack::import_legacy(Box::into_raw(Box::new(managed))) }
    } else {
        let (version, flags) = (DLPackVersion { major, minor: 99 }, DLManagedTensorVersioned::READ_ONLY);
        let deleter: Option<unsafe extern "C" fn(_)> = counting_deleter!(DLManagedTensorVersioned);
        let managed = DLManagedTensorVersioned { version, manager_ctx, deleter, flags, dl_tensor };
        // SAFETY: as above.
        unsafe { dlpack::import(Box::into_raw(Box::new(managed))) }
    };
    check(imported.as_ref().map_err(Clone::clone));
    assert_eq!(deleted.load(SeqCst), imported.is_err() as usize);
    std::thread::spawn(move || drop(imported)).join().unwrap();
    assert_eq!(deleted.load(SeqCst), 1);
}

#[test]
fn every_layout_is_imported_in_place() {
    for major in [0, 1] {
        for (dl_tensor, expected) in [
            (view(&[2, 2], None, 0), Tensor::new([[0f32, 1.0], [2.0, 3.0]])),
            (view(&[2, 2], Some(&[1, 4]), 8), Tensor::new([[2f32, 6.0], [3.0, 7.0]])),
            (view(&[2, 2], Some(&[0, -3]), 28), Tensor::new([[7f32, 4.0], [7.0, 4.0]])),
            (view(&[], None, 20), Tensor::new(5f32)),
        ] {
            let start = dl_tensor.data.wrapping_byte_add(dl_tensor.byte_offset as usize).cast_const().cast();
            with_import(major, dl_tensor, |x| assert_eq!(x.map(|x| (x, x.as_ptr())), Ok((&expected, start))));
        }
        let empty = DLTensor { data: null_mut(), ..view(&[3, 0], Some(&[0, 0]), 0) };
        with_import(major, empty, |x| assert_eq!(x.unwrap().shape(), [3, 0]));
    }
}

#[test]
fn what_cannot_be_imported_is_an_error_and_is_still_deleted() {
    let plain = || view(&[2], None, 0);
    let of_type = |code, bits, lanes| DLTensor { dtype: DLDataType { code, bits, lanes }, ..plain() };
    for major in [0, 1] {
        for (dl_tensor, code, reason) in [
            (DLTensor { device: DLDevice { device_type: 2, device_id: 0 }, ..plain() }, Code::Unimplemented, "CUDA"),
            (of_type(5, 32, 1), Code::Unimplemented, "complex32"),
            (of_type(2, 32, 4), Code::Unimplemented, "4 lanes"),
            (of_type(200, 8, 1), Code::Unimplemented, "type 200"),
            (DLTensor { ndim: -1, ..plain() }, Code::InvalidArgument, "rank -1"),
            (DLTensor { data: null_mut(), byte_offset: 8, ..plain() }, Code::InvalidArgument, "address"),
            (view(&[2], None, 1), Code::InvalidArgument, "address"),
            (view(&[-2], None, 0), Code::InvalidArgument, "[-2]"),
            (view(&[3], Some(&[i64::MIN]), 0), Code::InvalidArgument, "strides"),
            (view(&[i64::MAX, i64::MAX], None, 0), Code::ResourceExhausted, ""),
        ] {
            with_import(major, dl_tensor, |x| assert_fails(x, code, &[reason]));
        }
    }
    with_import(2, plain(), |x| assert_fails(x, Code::Unimplemented, &["DLPack 2.99"]));
    // SAFETY: null is allowed.
    assert_fails(unsafe { dlpack::import(null_mut()) }, Code::InvalidArgument, &["null"]);
}

#[test]
fn every_dtype_is_exported_in_place() {
    let transposed = DTYPES.map(|dtype| ramp(&[2, 3], dtype).transpose(0, 1));
    for x in samples().into_values().chain(transposed) {
        let (versioned, legacy) = (dlpack::export(&x).unwrap(), dlpack::export_legacy(&x).unwrap());
        // SAFETY: they have just been exported, and each is given away once.
        let copies = unsafe {
            assert_eq!(((*versioned).version.major, (*versioned).flags), (1, DLManagedTensorVersioned::READ_ONLY));
            assert_eq!((*versioned).dl_tensor.data.is_null(), x.numel() == 0);
            [dlpack::import(versioned).unwrap(), dlpack::import_legacy(legacy).unwrap()]
        };
        assert!(copies.iter().all(|y| *y == x && (x.numel() <= 1 || y.as_ptr() == x.as_ptr())));
    }
}

#[test]
fn an_export_holds_its_memory_until_it_is_deleted() {
    let owner = std::sync::Arc::new(());
    let held = owner.clone();
    // SAFETY: the values are static.
    let x = unsafe { Tensor::from_raw_parts(VALUES.as_ptr().cast(), &[8], &[1], DType::F32, move || drop(held)) };
    let managed = dlpack::export(&x.unwrap()).unwrap();
    assert_eq!(std::sync::Arc::strong_count(&owner), 2);
    // SAFETY: this is the one call.
    unsafe { (*managed).deleter.unwrap()(managed) };
    assert_eq!(std::sync::Arc::strong_count(&owner), 1);
}

#[test]
fn shared_memory_is_never_reused_for_a_result() {
    let fresh = || ramp(&[64], DType::F32);
    // SAFETY: it has just been exported.
    let share = |x: &Tensor| unsafe { dlpack::import(dlpack::export(x).unwrap()) }.unwrap();

    let x = fresh();
    let borrowed = share(&x);
    assert_eq!((x + 1.0, borrowed), (fresh() + 1.0, fresh()));
    let x = fresh();
    assert_eq!((share(&x) + 1.0, x), (fresh() + 1.0, fresh()));
    let variable = Variable::new(fresh());
    let borrowed = share(&variable.read());
    variable.assign_add(fresh());
    assert_eq!(borrowed, fresh());
}

#[test]
fn a_single_element_and_anything_portable_is_aligned_for_tensorflow() {
    let singles = DTYPES.map(|dtype| ramp(&[], dtype)).into_iter();
    let singles = singles.chain([ramp(&[4], DType::F32).at(1), ramp(&[1, 1], DType::I32)]).map(|x| (x.clone(), x));
    let matrix = ramp(&[3, 3], DType::F32);
    let views = [matrix.at(1), matrix.t(), matrix.at(0).broadcast_to([2, 3]), Tensor::from(vec![1u8, 2, 3])];
    for (x, exported) in singles.chain(views.map(|x| (x.clone(), dlpack::portable(&x).unwrap()))) {
        // SAFETY: it has just been exported.
        let y = unsafe { dlpack::import_legacy(dlpack::export_legacy(&exported).unwrap()) }.unwrap();
        assert!(y == x && y.is_contiguous() && y.as_ptr().addr().is_multiple_of(64), "{x:?}");
    }
    assert_eq!(dlpack::portable(&matrix).unwrap().as_ptr(), matrix.as_ptr());
}

#[test]
fn bools_that_are_neither_0_nor_1_are_true() {
    static BYTES: [u8; 3] = [0, 255, 1];
    let dtype = DLDataType { code: 6, bits: 8, lanes: 1 };
    let dl_tensor = DLTensor { data: BYTES.as_ptr().cast_mut().cast(), dtype, ..view(&[2, 3], Some(&[0, 1]), 0) };
    let mut managed = DLManagedTensor { dl_tensor, manager_ctx: null_mut(), deleter: None };
    // SAFETY: it is valid, and over static values.
    let mask = unsafe { dlpack::import_legacy(&mut managed) }.unwrap();
    assert_eq!(mask.cast(DType::I32), Tensor::new([[0, 1, 1], [0, 1, 1]]));
}
