use gradtape::prelude::*;
use gradtape::with_thread_count;

#[test]
fn a_read_never_changes_and_clones_share_state() {
    let v = Variable::new(Tensor::ones([50_000], DType::F32)).named("v");
    let (before, clone) = (v.read(), v.clone());
    clone.assign_add(2.0);
    assert_eq!((before.mean(..).item(), v.read().mean(..).item()), (1f32, 3f32));
    let address = v.read().as_ptr();
    v.assign_sub(&before);
    assert_eq!((v.read().as_ptr(), clone.name()), (address, Some("v".into())));
}

#[test]
fn additions_from_many_threads_all_count() {
    let v = Variable::new(Tensor::new(0));
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..500).for_each(|_| v.assign_add(1))))));
    assert_eq!(v.read().item::<i32>(), 2000);
}

#[test]
#[should_panic(expected = "Assign(f64[2], f64[3]): the variable has shape [2], but the value [3]")]
fn a_variable_keeps_its_shape() {
    Variable::new(Tensor::new([1.0, 2.0])).assign(Tensor::new([1.0; 3]));
}

#[test]
fn random_values_do_not_depend_on_the_thread_count() {
    let draw = |threads| {
        let rng = Rng::new(5);
        with_thread_count(threads, || [rng.uniform([20_001], DType::F32), rng.normal([20_001], DType::F64)])
    };
    assert_eq!(draw(1), draw(3));
}

#[test]
fn draws_and_children_have_the_right_moments_and_are_uncorrelated() {
    let rng = Rng::new(0);
    let mean = |x: Tensor| x.cast(DType::F64).mean(..).item::<f64>();
    let normals = [&rng, &rng, &rng.split(), &rng.split(), &Rng::new(1)].map(|rng| rng.normal([20_000], DType::F32));
    for (i, a) in normals.iter().enumerate() {
        assert!(mean(a.clone()).abs() < 0.03 && (mean(a.pow(4.0)) - 3.0).abs() < 0.3);
        for (j, b) in normals.iter().enumerate() {
            assert!((mean(a * b) - f64::from(i == j)).abs() < 0.04);
        }
    }
    for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16] {
        let uniform = rng.uniform([20_000], dtype);
        assert!(mean(uniform.min(..)) >= 0.0 && mean(uniform.max(..)) < 1.0 && (mean(uniform) - 0.5).abs() < 0.01);
    }
}
