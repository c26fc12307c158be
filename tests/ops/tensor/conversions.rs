use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use approx::{assert_abs_diff_eq, assert_abs_diff_ne, assert_relative_eq, assert_ulps_eq, assert_ulps_ne};
use gradtape::prelude::*;
use gradtape::{Element, bf16, f16};
use ndarray::{Axis, array, s};

#[test]
fn every_dtype_goes_in_and_out() {
    fn check<T: Element>(one: T, dtype: DType) {
        let x = Tensor::new([[one, T::default()], [one, one]]);
        assert_eq!((x.dtype(), x.t().to_vec::<T>()), (dtype, vec![one, one, T::default(), one]));
        assert_eq!(x.cast(DType::F64).sum(..).item::<f64>(), 3.0);
        assert_eq!(Tensor::ones([], dtype).item::<T>(), one);
        assert_eq!(Tensor::from_vec(Vec::<T>::new(), [2, 0]).unwrap().t().to_array::<T>().shape(), [0, 2]);
    }
    check(1f32, DType::F32);
    check(1f64, DType::F64);
    check(f16::ONE, DType::F16);
    check(bf16::ONE, DType::BF16);
    check(1i32, DType::I32);
    check(1i64, DType::I64);
    check(1u8, DType::U8);
    check(true, DType::Bool);
}

#[test]
fn wrong_lengths_and_types_are_refused() {
    assert!(Tensor::from_vec(vec![1.0; 5], [2, 3]).unwrap_err().message().contains("needs 6 values, but there are 5"));
    assert!(Tensor::from_bytes(&[2], [1], DType::Bool).is_err());
    assert!(Tensor::new(1.0).try_item::<f32>().unwrap_err().message().contains("cannot read f64[] as f32"));
    assert!(Tensor::new([1.0, 2.0]).try_item::<f64>().is_err());
}

#[test]
fn scalars_take_the_dtype_beside_them_if_they_fit() {
    assert_eq!(1.0 - Tensor::new(0.25f32) * 2, Tensor::new(0.5f32));
    assert_eq!(Tensor::new(1i64) + (i64::MAX - 1), Tensor::new(i64::MAX));
    assert!(catch_unwind(|| Tensor::new([1, 2]) * 0.5).is_err());
    assert!(catch_unwind(|| Tensor::new(1u8) + 256).is_err());
    assert!(catch_unwind(|| Tensor::new(1.0) + Tensor::new(1f32)).is_err());
}

#[test]
fn a_failed_assigning_operator_loses_nothing() {
    let mut x = Tensor::new([1.0, 2.0]);
    assert!(catch_unwind(std::panic::AssertUnwindSafe(|| x += Tensor::new([1.0; 3]))).is_err());
    assert_eq!(x, Tensor::new([1.0, 2.0]));
}

#[test]
fn ndarrays_of_any_layout_pass_without_a_copy() {
    let mut array = array![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]].slice_move(s![.., 1..]).reversed_axes();
    array.invert_axis(Axis(0));
    let (expected, address) = (array.clone().into_dyn(), array.as_ptr());
    let tensor = Tensor::from(array);
    assert_eq!(tensor.to_array::<f64>(), expected);
    let view = tensor.as_array::<f64>().unwrap();
    assert_eq!((view.as_ptr(), view), (address, expected.view()));
}

#[test]
fn a_callers_buffer_is_never_written_and_is_released_once() {
    let (buffer, releases) = (vec![1f32; 50_000], Arc::new(AtomicUsize::new(0)));
    let wrap = |strides: &[isize]| {
        let releases = releases.clone();
        let release = move || _ = releases.fetch_add(1, Relaxed);
        // SAFETY: the buffer outlives the tensors, and is not written.
        unsafe { Tensor::from_raw_parts(buffer.as_ptr().cast(), &[buffer.len()], strides, DType::F32, release) }
    };
    let view = wrap(&[1]).unwrap().reshape([2, -1]);
    assert_eq!(releases.load(Relaxed), 0);
    assert_eq!((view + 1.0).sum(..).item::<f32>(), 100_000.0);
    assert!(releases.load(Relaxed) == 1 && buffer.iter().all(|&value| value == 1.0));
    assert!(wrap(&[]).is_err() && releases.load(Relaxed) == 2);
}

#[test]
fn an_operand_lends_its_memory_only_if_nothing_else_sees_it() {
    let x = Tensor::ones([50_000], DType::F32);
    let (address, view) = (x.as_ptr(), x.flip(0));
    assert_ne!((x + 1.0).as_ptr(), address);
    let x = view.flip(0);
    assert_eq!(view.sum(..).item::<f32>(), 50_000.0);
    drop(view);
    assert_eq!((x + 1.0).as_ptr(), address);
}

#[test]
fn approx_compares_whole_tensors() {
    let x = Tensor::new([1f32, f32::INFINITY]);
    let next = Tensor::new([1f32.next_up(), f32::INFINITY]);
    assert_abs_diff_eq!(x, next, epsilon = 1e-6);
    assert_relative_eq!(x, next, max_relative = 1e-6);
    assert_ulps_eq!(x, next, max_ulps = 1);
    assert_ulps_ne!(x, next, max_ulps = 0);
    assert_abs_diff_ne!(x, x.unsqueeze(0), epsilon = 1.0);
    assert_abs_diff_ne!(x, x.cast(DType::F64), epsilon = 1.0);
}

#[test]
fn slices_borrowed_arrays_and_iterators_go_in_and_arrays_of_one_rank_come_out() {
    let (values, table) = (vec![1.0, 2.0, 3.0], array![[1, 2], [3, 4]]);
    for x in [
        Tensor::from(&values[..]),
        Tensor::from(&values),
        Tensor::from(&[1.0, 2.0, 3.0]),
        values.iter().copied().collect(),
    ] {
        assert_eq!(x, Tensor::new([1.0, 2.0, 3.0]));
    }
    assert_eq!(Tensor::from(&table.t()), Tensor::from(&*table).t());
    assert_eq!(ndarray::Array2::try_from(Tensor::from(&table).t()), Ok(table.t().to_owned()));
    assert_eq!(std::iter::empty::<u8>().collect::<Tensor>().shape(), [0]);
    let x = Tensor::from(&table);
    assert!(ndarray::Array3::<i32>::try_from(&x).unwrap_err().message().contains("i32[2, 2] as an array of rank 3"));
    assert!(ndarray::Array2::<f32>::try_from(&x).unwrap_err().message().contains("cannot read i32[2, 2] as f32"));
}
