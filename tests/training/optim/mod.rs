//! The optimizers against PyTorch's, and what they refuse.

use approx::assert_abs_diff_eq;
use gradtape::optim::*;
use gradtape::prelude::*;

struct Model {
    weight: Variable,
    bias: Variable,
}
module!(Model { weight, bias });

impl Model {
    fn new(dtype: DType) -> Self {
        let variable = |value: Tensor| Variable::new(value.cast(dtype));
        Self { weight: variable(Tensor::new([-1.2, 1.0, 0.3, -0.7, 2.0])), bias: variable(Tensor::new(0.5)) }
    }

    fn loss(&self) -> Tensor {
        let (weight, bias) = (self.weight.read(), self.bias.read());
        let (head, tail) = (weight.narrow(0, 0, 4), weight.narrow(0, 1, 4));
        (10.0 * (tail - head.square()).square() + (bias.sin() - head).square()).sum(..) + bias.square()
    }

    fn gradients(&self) -> Gradients {
        GradientTape::new().gradient(&self.loss(), self).unwrap()
    }

    fn point(&self) -> Tensor {
        Tensor::concat(&[self.weight.read(), self.bias.read().unsqueeze(0)], 0).cast(DType::F64)
    }
}

fn assert_follows<O>(run: &str, make: impl Fn(&Model) -> O, step: impl Fn(&O, &Model)) {
    let runs: serde_json::Value = serde_json::from_str(include_str!("trajectories.json")).unwrap();
    let points: [[f64; 6]; 20] = serde_json::from_value(runs[run].clone()).unwrap();
    let model = Model::new(DType::F64);
    let optimizer = make(&model);
    for (index, expected) in points.into_iter().enumerate() {
        step(&optimizer, &model);
        let error: f64 = (model.point() - Tensor::new(expected)).abs().max(..).item();
        assert!(error < 1e-9, "{run} is off by {error} after step {index}");
    }
}

fn assert_steps_follow<O: Optimizer>(run: &str, make: impl Fn(&Model) -> O) {
    assert_follows(run, make, |optimizer, model| optimizer.step(&model.gradients()));
}

#[test]
fn first_order_optimizers_follow_pytorch() {
    assert_steps_follow("sgd", |m| Sgd::new(m, 2e-3).weight_decay(0.1));
    assert_steps_follow("momentum", |m| Sgd::new(m, 2e-3).momentum(0.9));
    assert_steps_follow("nesterov", |m| Sgd::new(m, 2e-3).nesterov(0.8).weight_decay(0.1));
    assert_steps_follow("adam", |m| Adam::new(m, 0.1));
    assert_steps_follow("adam_options", |m| Adam::new(m, 0.1).betas(0.7, 0.9).eps(1e-3).weight_decay(0.2));
    assert_steps_follow("adamw", |m| AdamW::new(m, 0.1));
    assert_steps_follow("rmsprop", |m| RmsProp::new(m, 0.01));
    assert_steps_follow("rmsprop_options", |m| {
        RmsProp::new(m, 0.01).alpha(0.9).eps(1e-3).momentum(0.5).weight_decay(0.1)
    });
}

#[test]
fn groups_schedules_and_clipping_follow_pytorch() {
    let group = Group::new().rate_factor(0.5).weight_decay(0.5);
    assert_steps_follow("groups", |m| AdamW::new(m, 0.1).group(|name, _| name == "bias", group));
    assert_steps_follow("cosine", |m| Adam::new(m, 0.1).schedule(Schedule::cosine(16, 0.1).after_warm_up(4)));
    assert_steps_follow("step", |m| Adam::new(m, 0.1).schedule(Schedule::step(6, 0.5)));
    assert_steps_follow("linear", |m| Adam::new(m, 0.1).schedule(Schedule::linear(12, 0.2)));
    assert_steps_follow("one_cycle", |m| Adam::new(m, 0.1).schedule(Schedule::one_cycle(21)));
    assert_follows("clip_norm", |m| Sgd::new(m, 0.01), |sgd, m| sgd.step(&clip_by_global_norm(m.gradients(), 20.0)));
    assert_follows("clip_value", |m| Sgd::new(m, 0.01), |sgd, m| sgd.step(&clip_by_value(m.gradients(), 5.0)));
}

#[test]
fn lbfgs_follows_pytorch() {
    let step = |lbfgs: &Lbfgs, model: &Model| assert_eq!(lbfgs.step(|| model.loss()), Ok(model.loss().item()));
    assert_follows("lbfgs", |m| Lbfgs::new(m).max_iterations(4).history(3), step);
    assert_follows("lbfgs_defaults", |m| Lbfgs::new(m), step);
}

#[test]
fn lbfgs_backs_away_from_where_the_loss_is_undefined() {
    let model = Model::new(DType::F64);
    model.weight.assign(0.9);
    let loss = || (&model.weight * 50.0 - model.weight.read().log()).sum(..) + model.bias.read().square();
    Lbfgs::new(&model).max_iterations(100).step(loss).unwrap();
    assert_abs_diff_eq!(model.weight.read(), Tensor::full([5], 0.02, DType::F64), epsilon = 1e-5);
}

#[test]
fn a_failing_loss_leaves_the_weights_of_lbfgs_in_place() {
    let (model, mut calls) = (Model::new(DType::F64), 0);
    let failure = Lbfgs::new(&model).step(|| {
        calls += 1;
        (model.loss() / (2 - calls)).check_numerics("loss")
    });
    assert!(failure.is_err() && model.point() == Model::new(DType::F64).point());
}

#[test]
fn all_state_is_in_variables() {
    let (model, twin) = (Model::new(DType::F64), Model::new(DType::F64));
    let make = |model| AdamW::new(model, 0.1).schedule(Schedule::cosine(9, 0.0));
    let (optimizer, resumed) = (make(&model), make(&twin));
    (0..3).for_each(|_| optimizer.step(&model.gradients()));
    let everything = |model: &Model, optimizer: &AdamW| [model.named_variables(), optimizer.named_variables()].concat();
    for ((_, from), (_, to)) in everything(&model, &optimizer).iter().zip(everything(&twin, &resumed)) {
        to.assign(from);
    }
    optimizer.step(&model.gradients());
    resumed.step(&twin.gradients());
    assert_eq!(model.point(), twin.point());
}

#[test]
fn narrow_floats_and_large_weights_agree_with_the_formula() {
    for (dtype, epsilon) in [(DType::F32, 1e-6), (DType::F16, 2e-3), (DType::BF16, 2e-2)] {
        let start = Rng::new(0).uniform([301, 203], dtype).t() + 0.5;
        let model = Model { weight: Variable::new(start.clone()), bias: Model::new(dtype).bias };
        let gradients = GradientTape::new().gradient(&model.weight.read().square(), OrNone(&model)).unwrap();
        Adam::new(&model, 0.25).step(&gradients);
        assert_abs_diff_eq!(model.weight.read(), &start - 0.25, epsilon = epsilon);
        assert_eq!(model.bias.read(), Tensor::new(0.5).cast(dtype));
    }
}

#[test]
fn an_accumulator_averages_and_starts_again() {
    let model = Model::new(DType::F64);
    let accumulator = GradientAccumulator::new(&model);
    for _ in 0..2 {
        accumulator.add(&model.gradients());
        accumulator.add(&model.gradients().map(|gradient| gradient * 3.0));
        assert_abs_diff_eq!(accumulator.take_mean()["weight"], &model.gradients()["weight"] * 2.0, epsilon = 1e-12);
    }
}

#[test]
#[should_panic(expected = "`bias` has a gradient, but was frozen when the optimizer was made")]
fn a_thawed_variable_is_not_silently_left_out() {
    let model = Model::new(DType::F64);
    model.bias.set_trainable(false);
    let optimizer = Sgd::new(&model, 0.1);
    model.bias.set_trainable(true);
    optimizer.step(&model.gradients());
}

#[test]
#[should_panic(expected = "for another model")]
fn the_gradients_of_another_model_are_refused() {
    Sgd::new(&Model::new(DType::F64), 0.1).step(&Model::new(DType::F64).gradients());
}

#[test]
fn a_thawed_parameter_joins_as_if_it_had_been_there_all_along() {
    let train = |frozen_first: bool| {
        let model = Model::new(DType::F64);
        model.bias.set_trainable(!frozen_first);
        let optimizer = AdamW::new(&model, 0.1).schedule(Schedule::linear(8, 0.0));
        let optimizer = optimizer.group(|name, _| name == "bias", Group::new().weight_decay(0.5));
        model.bias.set_trainable(false);
        (0..3).for_each(|_| optimizer.step(&model.gradients()));
        model.bias.set_trainable(true);
        let optimizer = optimizer.include_thawed();
        (0..3).for_each(|_| optimizer.step(&model.gradients()));
        (model.point(), crate::values(&optimizer))
    };
    assert_eq!(train(true), train(false));
}
