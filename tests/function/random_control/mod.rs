//! Eager, traced, mapped and decomposed runs of a random program agree: in values, first and second derivatives, final
//! state and errors. `GRADTAPE_PROGRAMS=START..END` chooses other seeds.

mod program;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use gradtape::Result;
use gradtape::device::Device;
use gradtape::prelude::*;
use gradtape::testing::ProgramDevice;

use self::program::{Block, Dice, World};

const TOLERANCE: f64 = 1e-9;
const LANES: usize = 3;

/// Takes only whole programs of primitives.
static COMPILER: LazyLock<Device> = LazyLock::new(|| ProgramDevice::new().register());

type Subject<'a> = &'a dyn Fn(&Tensor, &Tensor) -> Result<Tensor>;
type Excuse<'a> = &'a dyn Fn(usize, f64, f64) -> bool;

#[derive(Clone, Copy, Debug)]
enum Order {
    ReverseOfReverse,
    ForwardOfReverse,
    ReverseOfForward,
}

/// The value, and two orders of derivatives by both arguments and perhaps a variable.
fn derivatives(f: Subject, order: Order, x: &Tensor, y: &Tensor, weight: Option<&Variable>) -> Result<Vec<Tensor>> {
    let (outer, forward) = (matches!(order, Order::ForwardOfReverse), !matches!(order, Order::ReverseOfReverse));
    let (tape, accumulator) = (GradientTape::new(), forward.then(ForwardAccumulator::new));
    tape.watch([x, y]);
    accumulator.iter().for_each(|it| it.watch([x, y], [&x.stop_gradient().cos(), &y.ones_like()]));
    let weights = Vec::from_iter(weight);
    let value = f(x, y)?;
    let mut first = vec![value.sin().sum(..)];
    first = match &accumulator {
        Some(accumulator) if !outer => accumulator.jvp(OrZeros(&first))?,
        _ => {
            let (of_inputs, of_weights) = tape.gradient_retained(&first[0], OrZeros(([x, y], &weights)))?;
            [of_inputs.to_vec(), of_weights].concat()
        }
    };
    let second = match accumulator {
        Some(accumulator) if outer => accumulator.jvp(OrZeros(&first))?,
        ended => {
            drop(ended);
            let target = first.iter().map(|it| it.sin().sum(..)).sum::<Tensor>();
            let (of_inputs, of_weights) = tape.gradient(&target, OrZeros(([x, y], &weights)))?;
            [of_inputs.to_vec(), of_weights].concat()
        }
    };
    Ok([vec![value], first, second].concat())
}

/// All that can be seen of a run.
#[derive(Debug)]
struct Outcome {
    results: Result<Vec<Vec<f64>>>,
    state: Vec<Vec<f64>>,
    ticks: u64,
}

impl Outcome {
    fn of(steady: bool, run: impl FnOnce(&World) -> Result<Vec<Tensor>>) -> Self {
        let ticks = Arc::<AtomicU64>::default();
        let world = World::new(&ticks, steady);
        let values = |tensors: Vec<Tensor>| Vec::from_iter(tensors.iter().map(Tensor::to_vec::<f64>));
        let results = run(&world).map(values);
        Self { results, state: values(world.state()), ticks: ticks.load(Relaxed) }
    }

    /// `excuse` may pass a difference, given the position of the result, its number and the eager one.
    fn agrees_with(&self, eager: &Self, excuse: Excuse) -> bool {
        let close = |got: &[Vec<f64>], want: &[Vec<f64>], excuse: Excuse| {
            let is_close = |at, a: f64, b: f64| is_within(TOLERANCE, a, b) || excuse(at, a, b);
            let are_close = |(at, (a, b)): (usize, (&Vec<f64>, &Vec<f64>))| {
                a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| is_close(at, a, b))
            };
            got.len() == want.len() && got.iter().zip(want).enumerate().all(are_close)
        };
        let results = match (&self.results, &eager.results) {
            (Ok(got), Ok(want)) => close(got, want, excuse),
            (Err(got), Err(want)) => failed_check(got) == failed_check(want) && failed_check(got).is_some(),
            _ => false,
        };
        results && close(&self.state, &eager.state, &|_, _, _| false) && self.ticks == eager.ticks
    }
}

fn is_within(tolerance: f64, got: f64, want: f64) -> bool {
    got == want
        || (got.is_nan() && want.is_nan())
        || (want.is_finite() && (got - want).abs() <= tolerance * want.abs().max(1.0))
}

/// The label of the check that an error is from.
fn failed_check(error: &gradtape::Error) -> Option<&str> {
    error.message().split('`').nth(1).filter(|label| label.ends_with("checked"))
}

struct Case {
    block: Block,
    order: Order,
    xs: Tensor,
    y: Tensor,
    /// Chooses among the ways to place the tape, the trace and the map.
    variant: usize,
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut dice = Dice(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let mut numbers = |count| Tensor::from((0..count).map(|_| dice.number()).collect::<Vec<_>>());
        let (xs, y) = (numbers(2 * LANES).reshape([LANES, 2]), numbers(2));
        let order = [Order::ReverseOfReverse, Order::ForwardOfReverse, Order::ReverseOfForward][dice.below(3)];
        Self { block: dice.block(2, 2, 2), order, xs, y, variant: dice.below(12) }
    }

    fn value(&self, world: &World, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        let results = world.run(&self.block, vec![x.clone(), y.clone()])?;
        Ok(&results[0] + &results[1] * 0.5)
    }

    fn all(&self, world: &World, f: Subject, x: &Tensor, y: &Tensor) -> Result<Vec<Tensor>> {
        derivatives(f, self.order, x, y, Some(&world.weight))
    }

    /// Whether a difference in the result at `at` comes of the order of a sum. `shares_y` is for derivatives around a map.
    fn is_reordered(&self, shares_y: bool, at: usize, got: f64, want: f64) -> bool {
        let sources = if shares_y { 2 } else { 3 };
        let first = if matches!(self.order, Order::ReverseOfForward) { 1 } else { sources };
        // A loop's derivative computes its steps again. So the gradient of that derivative has a term for each copy of a
        // half float, and rounds each, where eager code rounds their sum.
        let is_second =
            (1 + first..1 + first + sources).contains(&at) && !matches!(self.order, Order::ForwardOfReverse);
        let is_rounded = is_second && is_within(2.0 * self.block.rounding_in_loops(false), got, want);
        // A map adds up its lanes' gradients before the slope of what they share, and a loop after it. If that slope is
        // infinite, only the loop meets infinities of both signs.
        is_rounded || (shares_y && at > 0 && got.is_infinite() && want.is_nan())
    }

    /// Each way of running the program that disagrees with eager code.
    fn faults(&self) -> Vec<String> {
        let (x, y) = (&self.xs.at(0), &self.y);
        let whole = |world: &World, x: &Tensor, y: &Tensor| self.all(world, &|x, y| self.value(world, x, y), x, y);
        let eager = Outcome::of(false, |world| whole(world, x, y));
        let traced = Outcome::of(false, |world| {
            let alone = function(|[x, y]| self.value(world, x, y));
            let around = |x: &Tensor, y: &Tensor| self.all(world, &|x, y| alone.call([x, y]), x, y);
            match self.variant % 4 {
                0 => around(x, y),
                1 => function(|[x, y]| around(x, y)).call([x, y]),
                2 => function(|[x, y]| whole(world, x, y)).call([x, y]),
                _ => function(|[x, y]| whole(world, x, y)).call([&x.to_device(&COMPILER), &y.to_device(&COMPILER)]),
            }
        });
        let decomposed = Outcome::of(false, |world| {
            function(|[x, y]| whole(world, x, y)).trace([x, y])?.decomposed()?.call(&[x, y])
        });
        let (looped, mapped) = (self.over_lanes(false), self.over_lanes(true));
        let runs = [("traced", &traced, &eager), ("decomposed", &decomposed, &eager), ("mapped", &mapped, &looped)];
        let wrong = runs.into_iter().filter(|&(name, got, want)| {
            let shares_y = name == "mapped" && !self.variant.is_multiple_of(3);
            !got.agrees_with(want, &|at, got, want| self.is_reordered(shares_y, at, got, want))
        });
        wrong.map(|(name, got, want)| format!("{name}: {got:?}\n  eager: {want:?}")).collect()
    }

    /// Each lane has a world of its own, since lanes cannot take turns at a variable.
    fn over_lanes(&self, is_mapped: bool) -> Outcome {
        let ticks = Arc::<AtomicU64>::default();
        let map = |xs: &Tensor, each: &dyn Fn(&World, Tensor) -> Result<Vec<Tensor>>| {
            let lane = |x: Tensor| {
                let world = World::new(&ticks, true);
                Ok([each(&world, x)?, world.state()].concat())
            };
            if is_mapped {
                return vmap(xs.clone(), lane);
            }
            let lanes = (0..LANES as isize).map(|at| lane(xs.at(at))).collect::<Result<Vec<Vec<_>>>>()?;
            Ok((0..lanes[0].len())
                .map(|at| Tensor::stack(&Vec::from_iter(lanes.iter().map(|it| &it[at])), 0))
                .collect())
        };
        let run = |xs: &Tensor, y: &Tensor| match self.variant % 3 {
            0 => map(xs, &|world, x| self.all(world, &|x, y| self.value(world, x, y), &x, y)),
            _ => {
                let values =
                    |xs: &Tensor, y: &Tensor| Ok(map(xs, &|world, x| Ok(vec![self.value(world, &x, y)?]))?.remove(0));
                derivatives(&values, self.order, xs, y, None)
            }
        };
        let mut outcome = Outcome::of(true, |_| match is_mapped && self.variant < 6 {
            true => function(|[xs, y]| run(xs, y)).call([&self.xs, &self.y]),
            false => run(&self.xs, &self.y),
        });
        match &mut outcome.results {
            Ok(_) => outcome.ticks = ticks.load(Relaxed),
            // Lanes fail in another order than a loop's turns, so only the failure itself can agree.
            Err(error) if failed_check(error).is_some() => *error = gradtape::Error::new(error.code(), "`checked`"),
            Err(_) => {}
        }
        outcome
    }
}

#[test]
fn random_programs_agree_with_eager_code() {
    let seeds = std::env::var("GRADTAPE_PROGRAMS").unwrap_or("0..40".into());
    let (start, end) = seeds.split_once("..").expect("GRADTAPE_PROGRAMS is START..END");
    let mut failures = 0;
    for seed in start.parse().unwrap()..end.parse().unwrap() {
        let case = Case::new(seed);
        let faults = std::panic::catch_unwind(|| case.faults()).unwrap_or_else(|_| vec!["it panicked".into()]);
        if !faults.is_empty() {
            let Case { block, order, xs, y, variant } = case;
            println!(
                "seed {seed}, {order:?}, variant {variant}, at {:?} and {y}: {block:?}\n  {}",
                xs.to_vec::<f64>(),
                faults.join("\n  ")
            );
            failures += 1;
        }
    }
    assert_eq!(failures, 0);
}
