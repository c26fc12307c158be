//! The plug-in against the CPU's kernels, on what the conformance cases lack: every dtype, the edges, and draws.

use gradtape::Complex;
use gradtape::device::Device;
use gradtape::function::{Function, while_loop};
use gradtape::prelude::*;

use crate::{options, start};

pub const DTYPES: [DType; 8] =
    [DType::F32, DType::F64, DType::F16, DType::BF16, DType::I32, DType::I64, DType::U8, DType::Bool];

/// Expressions, each with its own text.
macro_rules! named {
    ($($value:expr),+ $(,)?) => {
        vec![$((stringify!($value), $value)),+]
    };
}

type Named = Vec<(&'static str, Tensor)>;

/// Runs `body` as one program, and holds each result to the CPU's, within so many roundings.
#[track_caller]
fn assert_agrees(device: &Device, roundings: f64, inputs: &[Tensor], body: impl Fn(&[Tensor]) -> Named) {
    let specs: Vec<_> = inputs.iter().map(|x| x.spec().clone()).collect();
    let function = Function::trace(&specs, |inputs| Vec::from_iter(body(inputs).into_iter().map(|it| it.1))).unwrap();
    let moved: Vec<_> = inputs.iter().map(|x| x.to_device(device)).collect();
    let results = function.call(&moved.iter().collect::<Vec<_>>()).unwrap();
    let mut failures = String::new();
    for (got, (name, want)) in results.iter().zip(body(inputs)) {
        assert_eq!((got.spec(), &got.device()), (want.spec(), device), "{name}");
        if let Some(difference) = difference(&got.to_device(&Device::cpu(0)), &want, roundings) {
            failures += &format!("\n{name} of {specs:?}: {difference}");
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

fn difference(got: &Tensor, want: &Tensor, roundings: f64) -> Option<String> {
    if want.dtype().is_complex() {
        return difference(&got.real(), &want.real(), roundings).or(difference(&got.imag(), &want.imag(), roundings));
    }
    let (epsilon, least_normal) = match want.dtype() {
        DType::F64 => (f64::EPSILON, f64::MIN_POSITIVE),
        DType::F32 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
        // They are computed in f32, and rounded once.
        DType::F16 => (2f64.powi(-10) / roundings.max(1.0), 2f64.powi(-14)),
        DType::BF16 => (2f64.powi(-7) / roundings.max(1.0), f32::MIN_POSITIVE.into()),
        _ => return (got != want).then(|| format!("it is {got}, not {want}")),
    };
    let [got, want] = [got, want].map(|x| x.cast(DType::F64).to_vec::<f64>());
    let is_close = |got: f64, want: f64| match want.is_finite() {
        // A plug-in may flush subnormal numbers.
        true => (got - want).abs() <= roundings * epsilon * want.abs() + least_normal,
        false => got == want || got.is_nan() && want.is_nan(),
    };
    (0..want.len())
        .find(|&at| !is_close(got[at], want[at]))
        .map(|at| format!("element {at} is {}, not {}", got[at], want[at]))
}

fn edges(dtype: DType) -> Tensor {
    let (inf, nan) = (f64::INFINITY, f64::NAN);
    Tensor::new([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-3, -20.25, 60.0, 3e9, -1e30, inf, -inf, nan]).cast(dtype)
}

#[test]
fn functions_of_floats_agree_at_the_edges() {
    let (_, device) = start(&options("edges"));
    for dtype in [DType::F32, DType::F64, DType::BF16] {
        let (x, y) = (edges(dtype), edges(dtype).unsqueeze(1));
        assert_agrees(&device, 200.0, &[x, y], |inputs| {
            let [x, y] = inputs else { unreachable!() };
            #[rustfmt::skip]
            return named![
                -x, x.abs(), x.sign(), x.floor(), x.ceil(), x.round(), x.sqrt(), x.rsqrt(), x.exp(), x.expm1(), x.log(),
                x.log1p(), x.sin(), x.cos(), x.tan(), x.tanh(), x.erf(), x.erfc(), x.digamma(), (x + 4.0).lgamma(),
                x.sigmoid(), x.softplus(), x.relu(), x + y, x - y, x * y, x / y, x.pow(y), x.atan2(y), x.maximum(y),
                x.minimum(y), x.hypot(y), grad(x, |x| x.digamma()).unwrap(),
            ];
        });
    }
}

#[test]
fn every_dtype_is_cast_compared_ordered_and_looked_up_as_on_the_cpu() {
    let (_, device) = start(&options("dtypes"));
    for dtype in DTYPES {
        let x = Tensor::stack(&[edges(dtype), edges(dtype).flip(0), edges(dtype).at(..3).tile([5])], 0);
        assert_agrees(&device, 1.0, &[x, Tensor::new([[2i64, 0], [14, 2], [1, 1]])], |inputs| {
            let ([x, at], row) = ([&inputs[0], &inputs[1]], inputs[0].at(0).unsqueeze(1));
            #[rustfmt::skip]
            let mut results = named![
                row.lt(x.at(1)), row.ge(x.at(1)), row.eq(x.at(1)), x.max(1), x.min(0), x.argmax(1), x.argmin(1),
                x.sort(1).1, x.sort_descending(1).1, x.top_k(2, 0).1, x.take(at, 1), x.gather(at, 1), x.t().flip(0),
                x.at(2).cumsum(0), x.at(2).sum(..), x.narrow(1, 0, 0).sum(1), x + x, x * x,
            ];
            results.extend(DTYPES.map(|to| ("a cast", x.cast(to))));
            results.push(("a cast and back", x.cast(DType::F16).cast(dtype)));
            results
        });
    }
}

#[test]
fn products_keep_the_digits_of_their_dtype() {
    let (_, device) = start(&options("products"));
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::I32, DType::I64, DType::U8] {
        // Positive terms do not cancel. TF32 would be thousands of roundings off, and so would sums kept in halves.
        let draw = |shape: &[usize]| (Rng::new(1).uniform(shape, DType::F32) * 3.0 + 1.0).cast(dtype);
        let inputs = [draw(&[64, 512]), draw(&[64]), draw(&[2, 16, 9, 9]), draw(&[16, 16, 3, 3])];
        assert_agrees(&device, 30.0, &inputs, |inputs| {
            let [x, bias, image, filters] = inputs else { unreachable!() };
            let mut results = named![x.matmul(x.t())];
            if dtype.is_float() {
                results.extend(named![x.linear(x, bias), image.conv2d(filters, None, ConvOptions::new().padding(1))]);
            }
            results
        });
    }
}

#[test]
fn draws_have_the_cpus_bits() {
    let (_, device) = start(&options("draws"));
    let draws = |rng: &Rng| {
        let mut draws = vec![rng.integers([5, 7], -3..1000), rng.integers([9], i64::MIN..i64::MAX)];
        draws.extend([DType::F32, DType::F64, DType::F16, DType::BF16].map(|dtype| rng.uniform([3, 11], dtype)));
        draws.extend([rng.bernoulli([101], 0.3), rng.permutation(20), rng.split().uniform([], DType::F32)]);
        (draws, rng.normal([33], DType::F64))
    };
    let (here, there) = (Rng::new(u64::MAX - 5), Rng::new(u64::MAX - 5));
    device.place(&there).unwrap();
    let compiled = function(|[]| draws(&there));
    for _ in 0..2 {
        let ((got, got_normal), (want, want_normal)) = (compiled.call([]).unwrap(), draws(&here));
        for (got, want) in got.iter().zip(&want) {
            assert_eq!((&got.device(), &got.to_device(&Device::cpu(0))), (&device, want));
        }
        assert_eq!(difference(&got_normal.to_device(&Device::cpu(0)), &want_normal, 1e3), None);
    }
    assert_eq!(there.uniform([5], DType::F32).to_vec::<f32>(), here.uniform([5], DType::F32).to_vec::<f32>());
}

#[test]
fn complex_numbers_go_in_and_out_and_are_arranged_and_transformed() {
    let (_, device) = start(&options("complex"));
    let inputs = [DType::F32, DType::F64].map(|part| {
        let ramp = Tensor::arange(1, 33, 1, part).reshape([2, 4, 2, 2]);
        Tensor::complex(ramp.square(), 7.0 - ramp)
    });
    let body = |z: &Tensor| {
        let edges = Tensor::new([Complex::new(f64::INFINITY, -0.5), Complex::new(1e-7, f64::NAN)]).cast(z.dtype());
        let (row, places) = (z.at((0, .., 0, 0)), Tensor::new([3, 0, 3]));
        named![
            z.real().gt(9.0).select(z.conj(), edges),
            z.pad([[0, 0], [1, -1], [0, 0], [0, 2]], Complex::new(0.5, 2.0)).flip(1).t(),
            row.with_slice(Step(.., 2), row.at(2..)),
            row.scatter_add(&places, row.take(&places, 0), 0),
            z.cast(DType::C128).matmul(z.cast(DType::C128).adjoint()).cumsum(1),
            while_loop(row.clone(), |z| z.abs().max(0).lt(1e3), |z| z * Complex::new(1.0, 1.0)).unwrap(),
            z.fft([0, 1, 2, 3]),
            z.real().rfft([3, 1]).irfft([3, 1], [2, 4]),
        ]
    };
    assert_agrees(&device, 0.0, &inputs, |inputs| inputs.iter().flat_map(body).collect());
}

#[test]
fn the_slope_of_an_angle_holds_far_from_the_unit_circle() {
    let (_, device) = start(&options("angle"));
    let z = Tensor::new([Complex::new(0f32, 1e-25), Complex::new(1e25, 0.0), Complex::new(1e-20, 1e-20)]);
    assert_agrees(&device, 4.0, &[z], |z| {
        let slope = grad(&z[0], |z| z.angle().sum(..)).unwrap();
        named![slope.real(), slope.imag()]
    });
}
