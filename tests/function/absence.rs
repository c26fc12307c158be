//! A derivative that eager code would not have is absent from traced code too, and not zero.

use gradtape::Result;
use gradtape::function::{Tensors, cond, scan, while_loop};
use gradtape::prelude::*;

use crate::{assert_close, assert_mentions};

fn scalar(value: f64) -> Tensor {
    Tensor::new(value)
}

#[derive(Clone)]
struct Experts {
    a: Variable,
    b: Variable,
}
module!(Experts { a, b });

impl Experts {
    fn new() -> Self {
        Self { a: Variable::new(scalar(1.0)), b: Variable::new(scalar(1.0)) }
    }

    fn values(&self) -> [f64; 2] {
        [self.a.read().item(), self.b.read().item()]
    }

    fn chosen_gradients(&self, choice: &Tensor) -> Result<Gradients> {
        let tape = GradientTape::new();
        tape.gradient(&cond(choice, || &self.a * 3.0, || &self.b * 2.0)?, OrNone(self))
    }
}

#[cfg(feature = "train")]
#[test]
fn branches_may_give_the_gradients_of_different_variables() -> Result<()> {
    use gradtape::optim::{Optimizer, Sgd};
    let model = Experts::new();
    let sgd = Sgd::new(&model, 0.25).weight_decay(1.0);
    let of = |weight: &Variable| GradientTape::new().gradient(&(weight * 2.0), OrNone(&model));
    let step = function(|[c]| cond(c, || of(&model.a), || of(&model.b)).map(|gradients| sgd.step(&gradients)));
    step.call([&Tensor::new(false)])?;
    assert_eq!(model.values(), [1.0, 0.25]);
    step.call([&Tensor::new(true)])?;
    assert_eq!(model.values(), [0.25, 0.25]);
    Ok(())
}

#[cfg(feature = "train")]
#[test]
fn an_expert_that_was_not_chosen_is_left_alone() -> Result<()> {
    use gradtape::optim::{AdamW, Optimizer, clip_by_global_norm};
    let run = |traced: bool| {
        let model = Experts::new();
        let adam = AdamW::new(&model, 0.1).weight_decay(0.5);
        let step = |c: &Tensor| model.chosen_gradients(c).map(|it| adam.step(&clip_by_global_norm(it, 1.0)));
        let (function, mut seen) = (function(|[c]| step(c)), Vec::new());
        for choice in [true, true, false, true].map(Tensor::new) {
            if traced { function.call([&choice]) } else { step(&choice) }?;
            seen.push(model.values());
        }
        Result::<_>::Ok(seen)
    };
    assert_eq!(run(true)?, run(false)?);
    assert_eq!(run(true)?[1][1], 1.0);
    Ok(())
}

#[test]
fn a_function_returns_only_the_gradients_that_the_call_has() -> Result<()> {
    let model = Experts::new();
    let inner = function(|[c]| model.chosen_gradients(c));
    let outer = function(|[c]| inner.call([c]));
    for gradients in [inner.call([&Tensor::new(false)])?, outer.call([&Tensor::new(false)])?] {
        assert_eq!((gradients.len(), gradients.get(&model.a), &gradients["b"]), (1, None, &scalar(2.0)));
    }
    assert_eq!(inner.trace([&Tensor::new(true)])?.call(&[&Tensor::new(true)])?, [scalar(3.0), scalar(0.0)]);

    let slopes = function(|[x, y]| {
        let tape = GradientTape::new();
        tape.watch([x, y]);
        tape.gradient(&cond(&x.gt(0.0), || x.floor(), || y * 2.0)?, OrNone([x, y]))
    });
    assert_eq!(slopes.call([&scalar(1.0), &scalar(1.0)])?, [Some(scalar(0.0)), None]);
    assert_eq!(slopes.call([&scalar(-1.0), &scalar(1.0)])?, [None, Some(scalar(2.0))]);
    Ok(())
}

#[test]
fn branches_and_steps_of_different_structure_are_refused() {
    #[derive(Clone)]
    enum Side {
        Left(Tensor),
        Right(Tensor),
    }
    impl Tensors for Side {
        fn visit_tensors(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
            let (Self::Left(tensor) | Self::Right(tensor)) = self;
            visitor(tensor);
        }
    }
    let x = scalar(1.0);
    let options = function(|[x]| cond(&x.gt(0.0), || (None, Some(x.clone())), || (Some(x.clone()), None)));
    assert_mentions(options.call([&x]).unwrap_err(), &["different structures"]);
    let lengths = function(|[x]| cond(&x.gt(0.0), || [vec![x.clone()], vec![]], || [vec![], vec![x.clone()]]));
    assert_mentions(lengths.call([&x]).unwrap_err(), &["different structures"]);
    let variants = function(|[x]| cond(&x.gt(0.0), || Side::Left(x.clone()), || Side::Right(x.clone())).map(drop));
    assert_mentions(variants.call([&x]).unwrap_err(), &["different structures"]);
    let swapping = scan((Some(x), None::<Tensor>), Tensor::new([1, 2]), |(a, b), _| ((b, a), ()));
    assert_mentions(swapping.unwrap_err(), &["changed its structure"]);
}

#[test]
fn the_branch_not_taken_brings_no_nan() -> Result<()> {
    let f = |x: &Tensor| {
        let root = x.sqrt();
        cond(&x.gt(0.0), || root.clone(), || x * 1.0)
    };
    let (xs, slopes) = (Tensor::new([0.0, 4.0]), Tensor::new([1.0, 0.25]));
    assert_eq!(function(|[x]| grad(x, f)).call([&scalar(0.0)])?, scalar(1.0));
    assert_eq!(vmap(xs.clone(), |x| grad(&x, f))?, slopes);
    let outside = |xs: &Tensor| grad(xs, |xs| vmap(xs.clone(), |x| f(&x)));
    assert_eq!(outside(&xs)?, slopes);
    assert_eq!(function(|[xs]| outside(xs)).call([&xs])?, slopes);
    assert_eq!(function(|[x]| hvp(x, x.ones_like(), f)).call([&scalar(0.0)])?, scalar(0.0));

    let constant_root = |x: &Tensor| Ok(cond(&x.gt(0.0), || x.clone(), || scalar(0.0))?.sqrt() + x);
    assert_eq!(function(|[x]| Ok(jvp(x, scalar(1.0), constant_root)?.1)).call([&scalar(0.0)])?, scalar(1.0));
    Ok(())
}

#[test]
fn a_state_that_nothing_uses_brings_no_nan() -> Result<()> {
    let f = |x: &Tensor| {
        let step = |(sum, root): (Tensor, Tensor), x: Tensor| ((sum + root, x.sqrt()), ());
        Ok(scan((scalar(0.0), scalar(0.0)), x.clone(), step)?.0.0)
    };
    assert_eq!(function(|[x]| grad(x, f)).call([&Tensor::new([4.0, 0.0])])?, Tensor::new([0.25, 0.0]));
    Ok(())
}

/// Only the last step counts, and the one before it has an infinite slope.
fn last_root(xs: &Tensor) -> Result<Tensor> {
    Ok(scan(scalar(0.0), xs.clone(), |_, x| (x.sqrt(), ()))?.0)
}

fn curvature(x: &Tensor, f: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    grad(x, |x| grad(x, &f))
}

#[test]
fn a_step_that_nothing_uses_brings_no_nan_at_higher_orders() -> Result<()> {
    let xs = Tensor::new([0.0, 4.0]);
    let ways: [fn(&Tensor) -> Result<Tensor>; 4] = [
        last_root,
        |xs| cond(&xs.sum(..).gt(0.0), || last_root(xs), || Ok(xs.sum(..))),
        |xs| Ok(scan(scalar(0.0), Tensor::stack(&[&(xs * 0.0), xs], 0), |_, xs| Ok((last_root(&xs)?, ())))?.0),
        |xs| {
            let step = |(at, _): (Tensor, Tensor)| (&at + 1, xs.take(&at, 0).sqrt());
            Ok(while_loop((Tensor::new(0i64), scalar(0.0)), |(at, _)| at.lt(2), step)?.1)
        },
    ];
    for way in ways {
        assert_eq!(function(|[xs]| curvature(xs, way)).call([&xs])?, Tensor::new([0.0, -1.0 / 32.0]));
    }
    let third = function(|[xs]| grad(xs, |xs| curvature(xs, last_root)));
    assert_eq!(third.call([&xs])?, Tensor::new([0.0, 3.0 / 256.0]));
    Ok(())
}

#[test]
fn a_first_derivative_keeps_no_flag_for_each_step() -> Result<()> {
    let xs = Tensor::ones([7], DType::F64);
    let traced = function(|[xs]| grad(xs, last_root)).trace([&xs])?;
    let printed = traced.optimized(std::slice::from_ref(xs.spec()))?.to_string();
    assert!(printed.contains("f64[7]") && !printed.contains("u8[7]"), "{printed}");
    Ok(())
}

#[test]
fn a_step_that_has_no_tangent_yet_brings_no_nan_at_second_order() -> Result<()> {
    let f = |x: &Tensor| Ok(scan(scalar(0.0), Tensor::new([0, 0]), |sum, _| (sum.sqrt() + x, ()))?.0);
    let traced = function(|[x]| hvp(x, x.ones_like(), f));
    assert_eq!(traced.call([&scalar(4.0)])?, scalar(-1.0 / 32.0));
    Ok(())
}

#[test]
fn an_example_that_does_not_use_a_value_brings_no_nan_at_second_order() -> Result<()> {
    let mapped = |xs: &Tensor| {
        vmap(xs.clone(), |x| {
            let root = x.sqrt();
            cond(&x.gt(0.0), || root.clone(), || &x * 1.0)
        })
    };
    let (xs, want) = (Tensor::new([0.0, 4.0]), Tensor::new([0.0, -1.0 / 32.0]));
    assert_eq!(curvature(&xs, mapped)?, want);
    assert_eq!(function(|[xs]| curvature(xs, mapped)).call([&xs])?, want);
    assert_eq!(hvp(&xs, xs.ones_like(), mapped)?, want);
    Ok(())
}

#[test]
fn watching_a_result_gives_it_a_tangent_whichever_branch_was_taken() -> Result<()> {
    let slope = |x: &Tensor| {
        let accumulator = ForwardAccumulator::new();
        accumulator.watch(x, scalar(1.0));
        let y = cond(&x.gt(0.0), || x * 2.0, || scalar(3.0))?;
        accumulator.watch(&y, scalar(1.0));
        accumulator.jvp(&y.square())
    };
    assert_eq!(slope(&scalar(-1.0))?, scalar(6.0));
    assert_eq!(function(|[x]| slope(x)).call([&scalar(-1.0)])?, scalar(6.0));
    Ok(())
}

#[test]
fn one_result_may_lead_to_another() -> Result<()> {
    type Pair = Result<(Tensor, Tensor)>;
    fn pair(x: Tensor) -> (Tensor, Tensor) {
        let h = x * 2.0;
        (h.clone(), h * 3.0)
    }
    let ways: [fn(&Tensor) -> Pair; 3] = [
        |x| cond(&x.gt(0.0), || pair(x.clone()), || (x.clone(), -x)),
        |x| while_loop((x.clone(), x.clone()), |(h, _)| h.lt(5.0), |(h, _)| pair(h)),
        |x| Ok(scan((x.clone(), x.clone()), Tensor::new([0, 0, 0]), |(h, _), _| (pair(h), ()))?.0),
    ];
    for way in ways {
        let slope = |x: &Tensor| {
            let tape = GradientTape::new();
            tape.watch(x);
            let (h, y) = way(x)?;
            tape.gradient(&(&h + y), &h)
        };
        assert_close(&slope(&scalar(1.0))?, &scalar(4.0));
        assert_close(&function(|[x]| slope(x)).call([&scalar(1.0)])?, &scalar(4.0));
    }
    Ok(())
}

#[test]
fn a_large_shared_weight_gets_the_gradient_of_a_loop() -> Result<()> {
    let (w, xs) = (crate::normal(0, [200, 200]) * 0.05, crate::normal(1, [6, 200]));
    let each = |w: &Tensor, x: Tensor| {
        let h = x.tanh();
        cond(&x.sum(..).gt(0.0), || h.matmul(w).sin(), || &h * 2.0)
    };
    let mapped = grad([&w, &xs], |[w, xs]| vmap(xs.clone(), |x| each(w, x)))?;
    let looped = grad([&w, &xs], |[w, xs]| Ok(scan((), xs.clone(), |(), x| each(w, x).map(|y| ((), y)))?.1))?;
    crate::assert_all_close(&mapped, &looped);
    Ok(())
}
