use gradtape::prelude::*;

#[test]
fn small_tensors_print_in_aligned_rows() {
    assert_eq!(Tensor::new([[1.0, -2.5], [30.0, f64::NAN]]).to_string(), "[[ 1.0 -2.5]\n [30.0  NaN]]");
    assert_eq!(Tensor::new([[[1, 2]], [[3, 40]]]).to_string(), "[[[ 1  2]]\n\n [[ 3 40]]]");
    assert_eq!(Tensor::new([true, false]).to_string(), "[ true false]");
    assert_eq!(Tensor::new([1.5e-7, 2.0]).to_string(), "[1.5e-7  2.0e0]");
    assert_eq!(format!("{:.2} {}", Tensor::new(0.126f32), Tensor::zeros([0, 2], DType::F32)), "0.13 []");
}

#[test]
fn large_tensors_show_their_edges() {
    assert_eq!(Tensor::from((0..2000).collect::<Vec<i32>>()).to_string(), "[   0    1    2 ... 1997 1998 1999]");
    let huge = Tensor::new(7).broadcast_to([1 << 20, 1 << 20]).to_string();
    assert_eq!(huge.lines().collect::<Vec<_>>()[2..5], [" [7 7 7 ... 7 7 7]", " ...", " [7 7 7 ... 7 7 7]"]);
}

#[test]
fn debug_has_the_shape_dtype_and_device() {
    let expected = "Tensor(shape=[2], dtype=f32, device=/job:localhost/replica:0/task:0/device:CPU:0, [1.0 2.0])";
    assert_eq!(format!("{:?}", Tensor::new([1f32, 2.0])), expected);
}
