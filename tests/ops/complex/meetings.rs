//! Where complex numbers meet the rest of the library.

use gradtape::function::{cond, scan, while_loop};
use gradtape::prelude::*;

use super::{C, assert_near, noise};

#[test]
fn control_flow_carries_them_and_their_derivatives() {
    let body = |z: &Tensor| {
        let (last, all) = scan(z.at(0), z.clone(), |total, z| (total * &z + C::I, z.conj())).unwrap();
        let turned = cond(&last.real().gt(0.0), || last.sqrt(), || last.exp()).unwrap();
        let grown = while_loop(turned, |z| z.abs().lt(9.0), |z| z * C::new(1.5, 1.0)).unwrap();
        (grown * all).real().sum(..)
    };
    let (z, traced) = (noise([3], 0), function(move |[z]| body(z)));
    gradcheck([&z], |[z]| traced.call([z])).unwrap();
    let whole = function(move |[z]| grad(z, body));
    assert_near(&whole.call([&z]).unwrap(), &grad(&z, body).unwrap(), 1e-12);
    assert_near(&whole.call([&z.cast(DType::C64)]).unwrap(), &grad(&z, body).unwrap(), 1e-5);
}

#[test]
fn long_fused_chains_equal_eager_code() {
    let body = |z: &Tensor| Tensor::complex((z * z.conj() + C::I).abs(), (z / (z - 3.0)).imag()).sign().t();
    for dtype in [DType::C64, DType::C128] {
        let z = noise([70, 130], 1).cast(dtype).t();
        assert_eq!(function(move |[z]| body(z)).call([&z]).unwrap(), body(&z));
    }
}

#[test]
fn strong_zeros_and_the_guard_see_them() {
    let z = Tensor::new([C::ZERO, C::ONE]);
    let masked = |z: &Tensor| z.ne(0.0).select(z.log().unsqueeze(1).matmul(z.at(1..)), 0.0).real();
    assert_eq!(with_strong_zeros(|| grad(&z, masked)).unwrap(), z);
    let guard = NumericsGuard::new();
    let _ = z.log();
    assert!(guard.finish().unwrap_err().message().contains("Log made 1 -Inf, the first at index [0]"));
    assert!(
        Tensor::complex(0.0, z.real().flip(0).log()).check_numerics("z").unwrap_err().message().contains("index [1]")
    );
}

#[cfg(feature = "train")]
#[test]
fn optimizers_treat_each_part_as_a_weight() {
    use gradtape::optim::{Adam, Lbfgs, Optimizer, RmsProp, Sgd, clip_by_global_norm, clip_by_value};

    struct Model {
        w: Variable,
    }
    module!(Model { w });

    let goal = noise([3], 2);
    let loss = |model: &Model| {
        let w = model.w.read();
        let z = if w.dtype().is_complex() { w } else { Tensor::complex(w.at((.., 0)), w.at((.., 1))) };
        (z.square() - goal.cast(z.dtype()).to_device(&z.device())).abs().square().sum(..)
    };
    let starts = [noise([3], 3), crate::results::parts(&noise([3], 3))];
    type Maker = fn(&Model) -> Box<dyn Optimizer>;
    let makers: [Maker; 3] = [
        |model| Box::new(Sgd::new(model, 0.01).momentum(0.5)),
        |model| Box::new(Adam::new(model, 0.1).weight_decay(0.1)),
        |model| Box::new(RmsProp::new(model, 0.01)),
    ];
    let device = gradtape::testing::ProgramDevice::new().register();
    for make in makers {
        let trained = |start: &Tensor| {
            let model = Model { w: Variable::new(start.clone()) };
            let optimizer = make(&model);
            for _ in 0..3 {
                let tape = GradientTape::new();
                let gradients = tape.gradient(&loss(&model), &model).unwrap();
                optimizer.step(&clip_by_value(clip_by_global_norm(gradients, 3.0), 1.0));
            }
            model.w.read()
        };
        assert_near(&trained(&starts[0]), &trained(&starts[1]), 1e-12);
        assert_near(&trained(&starts[0].cast(DType::C64)), &trained(&starts[1]), 1e-5);
        assert_near(&trained(&starts[0].to_device(&device)), &trained(&starts[1]), 1e-12);
    }
    let model = Model { w: Variable::new(starts[0].clone()) };
    assert!(Lbfgs::new(&model).max_iterations(60).step(|| loss(&model)).unwrap() < 1e-8);
}

#[test]
fn under_autocast_a_product_becomes_complex_in_f32() {
    let x = Rng::new(0).normal([4, 4], DType::F32);
    let all = |h: &Tensor| [h.fft(1), h.ifft(0), h.irfft(1, 6), Tensor::complex(h, h), Tensor::polar(h, h)];
    let (product, got) = autocast(DType::BF16, || (x.matmul(&x), all(&x.matmul(&x))));
    assert_eq!((product.dtype(), got), (DType::BF16, all(&product.cast(DType::F32))));
}
