//! Mixed precision gives what casts written by hand give, whichever way the code is run.

use approx::assert_abs_diff_eq;
use gradtape::data::{Loader, TensorDataset};
use gradtape::device::{Device, ReplicaGroup};
use gradtape::function::{Function, Node, cond, scan, while_loop};
use gradtape::nn::{BatchNorm, Conv2d, Flatten, GroupNorm, Linear, Lstm, RecurrentOptions, RmsNorm};
use gradtape::nn::{Sequential, TransformerBlock};
use gradtape::optim::{Adam, Optimizer, Sgd};
use gradtape::prelude::*;
use gradtape::testing::ProgramDevice;
use gradtape::train::Trainer;
use gradtape::{Attrs, Op, Profiler, Result};

use crate::{assert_says, panic_message, values};
use DType::{BF16, F16, F32, F64};

fn normal(seed: u64, shape: impl AsRef<[usize]>) -> Tensor {
    Rng::new(seed).normal(shape, F32)
}

#[track_caller]
fn assert_near(got: &Tensor, wanted: &Tensor, share: f64) {
    let largest = wanted.abs().max(..).cast(F64).item::<f64>();
    assert_abs_diff_eq!(got.cast(F32), wanted.cast(F32), epsilon = share * largest);
}

fn unchanged(x: &Tensor, w: &Tensor) -> Tensor {
    (x.matmul(w).tanh().matmul(w) + x).softmax(-1).square().sum(..)
}

fn by_hand(x: &Tensor, w: &Tensor) -> Tensor {
    let product = x.cast(BF16).matmul(w.cast(BF16)).tanh().matmul(w.cast(BF16));
    (product.cast(F32) + x).softmax(-1).square().sum(..)
}

#[test]
fn each_kind_of_op_gets_its_dtype() {
    static WIDE: Op = Op::new("Wide", 1..=1, |x, _| Ok(vec![x[0].clone()]), |call| Ok(vec![call.input(0) * 2.0]));
    let x = normal(0, [4, 4]);
    for half in [BF16, F16] {
        autocast(half, || {
            let (y, attention) = (x.matmul(&x), AttentionOptions::new().mask(&x));
            let einsum = Tensor::einsum("ij,jk", [&x, &y]);
            for narrow in [y.relu(), &y * 0.1, y.t(), y.max(0), einsum, x.attention(&y, &x, attention)] {
                assert_eq!(narrow.dtype(), half);
            }
            let losses =
                [y.mse(&x), y.cross_entropy(x.argmax(1)), y.cross_entropy(x.softmax(1)), y.bce_with_logits(&x)];
            let sums =
                [y.sum(..), y.mean(0), y.var(.., 0), y.softmax(0), y.layer_norm(1.0, 0.0, 1e-5), y.max(..).exp()];
            let others = [&y + &x, Tensor::concat(&[&y, &x], 0), WIDE.run(&[&y], &Attrs::new()).unwrap().remove(0)];
            assert!(losses.iter().chain(&sums).chain(&others).all(|wide| wide.dtype() == F32));
            assert_eq!(autocast(F32, || y.matmul(&x)).dtype(), F32);
            assert_eq!(x.cast(F64).matmul(x.cast(F64)).dtype(), F64);
            assert_says(panic_message(|| x.matmul(x.cast(F64))), &["f32[4, 4], f64[4, 4]"]);
            assert_eq!(x.lstsq(&x).unwrap(), autocast(F32, || x.lstsq(&x).unwrap()));

            let cache = Variable::buffer(x.zeros_like());
            cache.assign_slice(0, y.at(0));
            assert_eq!(cache.read().at(0), y.at(0).cast(F32));
        });
    }
    assert_says(panic_message(|| autocast(F64, || ())), &["f16, bf16 or f32, not f64"]);
    assert_eq!(x.matmul(&x).dtype(), F32);
}

#[test]
fn derivatives_of_every_kind_are_those_of_casts_by_hand() -> Result<()> {
    let (x, w, v) = (normal(0, [2, 3]), normal(1, [3, 3]), normal(2, [3, 3]));
    let all = |f: &dyn Fn(&Tensor) -> Tensor| -> Result<_> {
        let third = grad(&w, |w| grad(w, |w| grad(w, f).unwrap().square().sum(..)).unwrap().sum(..))?;
        Ok([grad(&w, f)?, jvp(&w, &v, f)?.1, hvp(&w, &v, f)?, hessian(&w, f)?, third])
    };
    let wanted = all(&|w| by_hand(&x, w))?;
    assert_eq!(all(&|w| autocast(BF16, || unchanged(&x, w)))?, wanted);
    assert_eq!(autocast(BF16, || all(&|w| unchanged(&x, w)))?, wanted);
    // What ran in f32 is differentiated in f32.
    let exact = grad(&w, |w| unchanged(&x, w))?;
    assert_eq!(autocast(BF16, || grad(&w, |w| autocast(F32, || recompute(|| unchanged(&x, w)))))?, exact);
    Ok(())
}

#[test]
fn it_reaches_into_traces_maps_threads_and_devices() -> Result<()> {
    let (x, w) = (normal(0, [2, 3]), normal(1, [3, 3]));
    let traced = function(|[x, w]| unchanged(x, w));
    let device = ProgramDevice::new().register();
    let ways: [&dyn Fn(&Tensor) -> Tensor; 6] = [
        &|w| traced.call([&x, w]).unwrap(),
        &|w| recompute(|| unchanged(&x, w)),
        &|w| par_map([0, 1], |row| unchanged(&x.at(row), w)).iter().sum(),
        &|w| vmap(x.clone(), |row| unchanged(&row, w)).unwrap().sum(..),
        &|w| unchanged(&x.to_device(&device), &w.to_device(&device)).to_device(&x.device()),
        &|w| traced.call([&x.to_device(&device), &w.to_device(&device)]).unwrap().to_device(&x.device()),
    ];
    let (exact, (value, gradient)) = (traced.call([&x, &w])?, value_and_grad(&w, |w| by_hand(&x, w))?);
    assert!((&exact - &value).abs().item::<f32>() > 1e-4);
    for way in ways {
        assert_near(&autocast(BF16, || way(&w)), &value, 1e-6);
        assert_near(&autocast(BF16, || grad(&w, way))?, &gradient, 0.01);
        assert_near(&way(&w), &exact, 1e-6);
    }

    // A graph that is finished keeps its dtypes, and one that was traced in the mode keeps it.
    let finished = Function::trace(&[x.spec().clone(), w.spec().clone()], |it| unchanged(&it[0], &it[1]))?;
    let rounded = x.cast(BF16);
    assert_eq!(autocast(BF16, || finished.call(&[&rounded, &w]))?, finished.call(&[&rounded.cast(F32), &w])?);
    assert_near(&autocast(BF16, || traced.trace([&x, &w]))?.call(&[&x, &w])?[0], &value, 1e-6);
    Ok(())
}

#[test]
fn control_flow_carries_f32_eagerly_and_traced() -> Result<()> {
    let (xs, w) = (normal(0, [3, 2, 4]), normal(1, [4, 4]) * 0.5);
    let model = |xs: &Tensor, w: &Tensor| -> Result<Tensor> {
        let (h, ys) = scan(xs.at(0).matmul(w), xs.clone(), |h, x| ((h + &x).matmul(w).tanh(), x.matmul(w)))?;
        let h = cond(&xs.abs().sum(..).gt(0.0), || h.matmul(w), || h.clone())?;
        let (_, h) = while_loop((Tensor::new(0), h), |(step, _)| step.lt(2), |(step, h)| (step + 1, h.matmul(w)))?;
        assert_eq!(h.dtype(), F32);
        Ok(h.sum(..) + ys.sum(..))
    };
    let step = |[xs, w]: [&Tensor; 2]| value_and_grad(w, |w| model(xs, w));
    let (exact, eager) = (step([&xs, &w])?, autocast(BF16, || step([&xs, &w]))?);
    let traced = autocast(BF16, || function(step).call([&xs, &w]))?;
    let graph =
        autocast(BF16, || function(step).trace([&xs, &w]))?.optimized(&[xs.spec().clone(), w.spec().clone()])?;
    let loops = graph.nodes().iter().filter(|node| ["Scan", "While"].contains(&node.op().name()));
    let takes_halves =
        |node: &Node| node.inputs().iter().any(|&x| graph.dtype(x) == BF16 && graph.shape(x) == [Some(4); 2]);
    assert_eq!(Vec::from_iter(loops.map(takes_halves))[..2], [true; 2], "{graph}");
    assert_ne!(eager.1, exact.1);
    assert_near(&eager.1, &exact.1, 0.03);
    assert_near(&traced.0, &eager.0, 1e-5);
    assert_near(&traced.1, &eager.1, 0.01);
    Ok(())
}

#[test]
fn a_custom_gradient_runs_in_the_mode_of_its_closure() -> Result<()> {
    let (x, w) = (normal(0, [2, 3]), normal(1, [3, 3]));
    let custom = |w: &Tensor| {
        let backward =
            |b: &gradtape::Backward| [b.upstream(0).matmul(b.input(1).t()), b.input(0).t().matmul(b.upstream(0))];
        custom_gradient([&x, w], |[x, w]| x.matmul(w), backward).tanh().sum(..)
    };
    let wanted = grad(&w, |w| autocast(BF16, || x.matmul(w).tanh().sum(..)))?;
    assert_eq!(grad(&w, |w| autocast(BF16, || custom(w)))?, wanted);
    Ok(())
}

#[test]
fn a_weight_is_converted_once_and_again_when_it_changes() -> Result<()> {
    let (x, w) = (normal(0, [2, 3]).cast(BF16), Variable::new(normal(1, [3, 3])));
    let thrice = || (0..3).fold(x.clone(), |x, _| x.matmul(&w));
    let profiler = Profiler::new();
    autocast(BF16, || (thrice(), recompute(thrice), par_map([0, 1], |_| thrice())));
    assert_eq!(profiler.finish().rows().iter().find(|row| row.op == "Cast").unwrap().kernels, 1);

    let noise = Rng::new(0);
    let dropped = function(|[]| (0..3).fold(x.clone(), |x, _| x.dropout(0.5, &noise).matmul(&w)));
    let graph = autocast(BF16, || dropped.trace([]))?.optimized(&[])?.to_string();
    assert_eq!(graph.matches("ReadVariable").count(), 1, "{graph}");

    let gradient = || GradientTape::new().gradient(&thrice(), &w);
    let (wanted, address) = (autocast(BF16, gradient)?, w.read().as_ptr());
    autocast(BF16, || {
        // The copy is made where no tape sees it.
        no_grad(thrice);
        assert_eq!(gradient()?, wanted);
        w.assign_slice(0, 1.0);
        assert_eq!((x.matmul(&w), w.read().as_ptr()), (x.matmul(w.read().cast(BF16)), address));
        std::thread::scope(|threads| _ = threads.spawn(|| w.assign_slice(1, 2.0)));
        assert_eq!(x.matmul(&w), x.matmul(w.read().cast(BF16)));
        Ok(())
    })
}

#[test]
fn unchanged_layers_follow_f32() -> Result<()> {
    let rng = Rng::new(0);
    let check = |model: &dyn Module, forward: &dyn Fn(Mode) -> Tensor| {
        let run = || {
            let (tape, y) = (GradientTape::new(), forward(Mode::Train(&Rng::new(1))));
            let gradients = tape.gradient(&y.mse(normal(2, y.shape())), model).unwrap();
            Tensor::concat(&Vec::from_iter(gradients.iter().map(|(_, _, it)| it.flatten(..))), 0)
        };
        let (exact, mixed) = (run(), autocast(BF16, run));
        assert!(mixed.dtype() == F32 && mixed != exact);
        assert_near(&mixed, &exact, 0.05);
        assert_near(&autocast(F16, || forward(Mode::Eval)), &forward(Mode::Eval), 0.01);
    };
    let convolution = |inputs| Conv2d::new(inputs, 4, 2, ConvOptions::new(), &rng);
    let cnn = Sequential::new().layer(convolution(1)).layer(BatchNorm::new(4)).function(Tensor::gelu);
    let cnn = cnn.layer(convolution(4)).layer(GroupNorm::new(2, 4)).layer(Flatten);
    let cnn = cnn.layer(Linear::new(16, 3, &rng)).layer(RmsNorm::new(3));
    check(&cnn, &|mode| cnn.forward(&normal(3, [3, 1, 4, 4]), mode));
    let (x, block) = (normal(4, [2, 3, 4]), TransformerBlock::new(4, 2, 8, &rng).activation(Tensor::gelu));
    check(&block, &|mode| block.forward_masked(&x, &Tensor::new([true, true, false]), mode));
    let lstm = Lstm::new(4, 3, RecurrentOptions::new().layers(2), &rng);
    check(&lstm, &|mode| lstm.forward(&x, None, mode).0);
    Ok(())
}

fn data() -> Loader<2> {
    let x = normal(0, [16, 3]);
    Loader::new(TensorDataset::new([x.clone(), x.matmul(normal(1, [3, 2]))]).unwrap(), 4)
}

/// Trains on a loss of this size.
fn trainer<'a>(model: &'a Linear, optimizer: &'a dyn Optimizer, size: f64) -> Trainer<'a, 2> {
    Trainer::new(model, optimizer, move |[x, y], _| model.forward(x).mse(y) * size).progress(false)
}

#[test]
fn the_trainer_scales_gradients_that_f16_would_lose_or_overflow() -> Result<()> {
    let compiling = ProgramDevice::new().register();
    let replicas = ReplicaGroup::parallel(&[Device::cpu(0), Device::cpu(1)])?;
    for size in [1e-8, 1.0, 1e7] {
        let train = |way: &str| -> Result<Tensor> {
            let model = Linear::new(3, 2, &Rng::new(0));
            if way == "compiled" {
                compiling.place(&model)?;
            }
            let optimizer = Sgd::new(&model, 0.1 / size);
            let trainer = trainer(&model, &optimizer, size);
            let mut trainer = match way {
                "f32" => trainer,
                "eager" => trainer.autocast(F16),
                "replicas" => trainer.autocast(F16).replicas(&replicas),
                _ => trainer.autocast(F16).traced(),
            };
            trainer.fit(&data())?;
            Ok(model.weight.read().to_device(&Device::cpu(0)))
        };
        let exact = train("f32")?;
        for way in ["eager", "traced", "compiled", "replicas"] {
            let mixed = train(way)?;
            assert_ne!(mixed, exact);
            assert_near(&mixed, &exact, 0.005);
        }
    }
    Ok(())
}

#[test]
fn the_scale_grows_and_resumes_bit_for_bit() -> Result<()> {
    let train = |path: &str, steps| {
        let model = Linear::new(3, 2, &Rng::new(0));
        let optimizer = Adam::new(&model, 1e-3);
        trainer(&model, &optimizer, 1e-3).autocast(F16).checkpoint(path).steps(steps).fit(&data()).unwrap();
        (values(&model), gradtape::io::TensorFile::open(path).unwrap().read("trainer.loss_scale.factor").unwrap())
    };
    assert_eq!(train("mem://scaled", 101).1, Tensor::new(65536f32));
    let whole = train("mem://scaled_whole", 202);
    assert_eq!(whole.1, Tensor::new(131072f32));
    assert_eq!(train("mem://scaled", 202), whole);

    // A run may also turn to f16, and back.
    let model = Linear::new(3, 2, &Rng::new(0));
    let optimizer = Adam::new(&model, 1e-3);
    for (epochs, dtype) in [(1, BF16), (2, F16), (3, F32)] {
        trainer(&model, &optimizer, 1.0).autocast(dtype).checkpoint("mem://turning").epochs(epochs).fit(&data())?;
    }
    Ok(())
}

#[test]
fn a_gradient_that_no_scale_makes_finite_is_reported() {
    let model = Linear::new(3, 2, &Rng::new(0));
    let (optimizer, before) = (Sgd::new(&model, 0.1), values(&model));
    let loss = |[x, _]: &[Tensor; 2], _: Mode| (model.forward(x).sum(..) * 0.0).sqrt();
    let error = Trainer::new(&model, &optimizer, loss).autocast(F16).progress(false).fit(&data()).unwrap_err();
    assert_says(error, &["was not taken", "gradient of weight", "Sqrt"]);
    assert_eq!(values(&model), before);
}
