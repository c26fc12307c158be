//! Each complex input or output of these cases is a pair of real ones: its parts.

use gradtape::Tensor;

use super::bindings;
use crate::arguments::Arguments;

bindings! { |a|
    complex_unary => parts(unary(a, &z(a, 0)));
    complex_binary => parts(binary(a, &z(a, 0), &z(a, 1)));
    complex_solve => z(a, 0).solve(z(a, 1)).map(parts);
    complex_inverse => z(a, 0).inverse().map(parts);
    complex_det => parts(z(a, 0).det());
    complex_expm => parts(z(a, 0).expm());
    complex_eigvalsh => z(a, 0).eigvalsh();
    complex_svdvals => z(a, 0).svdvals();
    fft => parts(z(a, 0).fft(axes(a)));
    ifft => parts(z(a, 0).ifft(axes(a)));
    rfft => parts(a[0].rfft(axes(a)));
    irfft => z(a, 0).irfft(axes(a), a.get::<Vec<i64>>("sizes"));
}

fn z(a: &Arguments, index: usize) -> Tensor {
    Tensor::complex(&a[2 * index], &a[2 * index + 1])
}

fn parts(y: Tensor) -> Vec<Tensor> {
    if y.dtype().is_complex() { vec![y.real(), y.imag()] } else { vec![y] }
}

fn axes(a: &Arguments) -> Vec<i64> {
    a.get("axes")
}

fn unary(a: &Arguments, z: &Tensor) -> Tensor {
    macro_rules! by_name {
        ($($method:ident)+) => {
            match &*a.get::<String>("op") {
                $(stringify!($method) => z.$method(),)+
                "reciprocal" => z.recip(),
                "sgn" => z.sign(),
                other => a.unknown(other),
            }
        };
    }
    by_name!(neg conj real imag abs angle square sqrt rsqrt exp expm1 log log1p log2
        sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh)
}

fn binary(a: &Arguments, z: &Tensor, w: &Tensor) -> Tensor {
    match &*a.get::<String>("op") {
        "add" => z + w,
        "sub" => z - w,
        "mul" => z * w,
        "div" => z / w,
        "pow" => z.pow(w),
        "matmul" => z.matmul(w),
        other => a.unknown(other),
    }
}
