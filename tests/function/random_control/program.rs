//! Random programs with nested control flow, variables, draws, checks, stateful ops, NaNs and halves.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once};

use gradtape::function::{cond, scan, while_loop};
use gradtape::prelude::*;
use gradtape::{AttrType, Attrs, Op, Result, Saves, register_gradient};

/// Each statement adds one or two registers, which hold f64 vectors of two elements.
#[derive(Debug)]
pub enum Statement {
    Unary(usize, usize),
    Binary(usize, usize, usize),
    Constant(f64),
    Halves(DType, usize, usize),
    Read,
    Assign(usize),
    Count,
    Draw(usize),
    Check(usize),
    Stateful(usize),
    Cond(Test, Block, Block),
    /// The state, what is scanned, and the body, which gives the next state and a result.
    Scan([usize; 2], Vec<usize>, Block),
    While([usize; 2], Test, Block),
}

#[derive(Debug)]
pub enum Test {
    Positive(usize),
    Drawn,
}

#[derive(Debug)]
pub struct Block {
    statements: Vec<Statement>,
    results: Vec<usize>,
}

impl Block {
    /// The epsilon of the coarsest half float that is used within a loop, or 0.
    pub fn rounding_in_loops(&self, is_in_a_loop: bool) -> f64 {
        let of = |statement: &Statement| match statement {
            Statement::Halves(DType::BF16, ..) if is_in_a_loop => 1.0 / 128.0,
            Statement::Halves(..) if is_in_a_loop => 1.0 / 1024.0,
            Statement::Cond(_, a, b) => a.rounding_in_loops(is_in_a_loop).max(b.rounding_in_loops(is_in_a_loop)),
            Statement::Scan(.., body) | Statement::While(.., body) => body.rounding_in_loops(true),
            _ => 0.0,
        };
        self.statements.iter().map(of).fold(0.0, f64::max)
    }
}

pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, count: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        ((self.0 >> 33) % count as u64) as usize
    }

    /// A zero now and then gives roots their infinite slope.
    pub fn number(&mut self) -> f64 {
        if self.below(7) == 0 { 0.0 } else { (self.below(3000) as f64 - 1000.5) / 1000.0 }
    }

    fn register(&mut self, count: usize) -> usize {
        if self.below(2) == 0 { count - 1 - self.below(count.min(2)) } else { self.below(count) }
    }

    fn test(&mut self, count: usize) -> Test {
        if self.below(6) == 0 { Test::Drawn } else { Test::Positive(self.register(count)) }
    }

    pub fn block(&mut self, mut count: usize, depth: usize, results: usize) -> Block {
        let mut statements = Vec::new();
        for _ in 0..1 + self.below(2 + depth) {
            let (a, b) = (self.register(count), self.register(count));
            let statement = match self.below(if depth == 0 { 20 } else { 20 + 6 * depth }) {
                0..=6 => Statement::Unary(self.below(UNARY.len()), a),
                7..=11 => Statement::Binary(self.below(BINARY.len()), a, b),
                12 => Statement::Constant(self.number()),
                13 => Statement::Halves([DType::F16, DType::BF16][self.below(2)], a, b),
                14 => Statement::Read,
                15 => Statement::Assign(a),
                16 => Statement::Count,
                17 => Statement::Draw(a),
                18 => Statement::Check(a),
                19 => Statement::Stateful(a),
                choice if choice % 3 == 0 => {
                    Statement::Cond(self.test(count), self.block(count, depth - 1, 2), self.block(count, depth - 1, 2))
                }
                choice if choice % 3 == 1 => {
                    let xs = (0..self.below(4)).map(|_| self.register(count)).collect();
                    Statement::Scan([a, b], xs, self.block(count + 3, depth - 1, 3))
                }
                _ => Statement::While([a, b], self.test(count + 2), self.block(count + 2, depth - 1, 2)),
            };
            count += match statement {
                Statement::Cond(..) | Statement::While(..) => 2,
                Statement::Scan(..) => 3,
                _ => 1,
            };
            statements.push(statement);
        }
        Block { statements, results: (0..results).map(|_| self.register(count)).collect() }
    }
}

const UNARY: [fn(&Tensor) -> Tensor; 10] = [
    Tensor::sin,
    Tensor::tanh,
    |x| x.abs().sqrt(),
    Tensor::sqrt,
    Tensor::floor,
    Tensor::relu,
    Tensor::stop_gradient,
    |x| x.flip(0) * 0.7 - 0.2,
    |x| x.softmax(0),
    |x| no_grad(|| x.cos()) * x,
];

const BINARY: [fn(&Tensor, &Tensor) -> Tensor; 5] = [
    |a, b| a + b * 0.5,
    |a, b| (a * b).sin(),
    |a, b| a * b.tanh(),
    |a, b| a.gt(0.3).select(a, b),
    |a, b| a.matmul(b).cos() * a,
];

/// Gives its input times a factor, and the factor. Unless `steady`, that depends on how often it has run.
static TICK: Op = Op::new(
    "Tick",
    1..=1,
    |inputs, _| Ok(vec![inputs[0].clone(); 2]),
    |call| {
        let runs = call.attrs().object::<AtomicU64>("runs").unwrap().fetch_add(1, Relaxed);
        let factor =
            call.input(0).full_like(if call.attrs().bool("steady") { 0.75 } else { 0.5 + (runs % 4) as f64 / 4.0 });
        Ok(vec![call.input(0) * &factor, factor])
    },
)
.with_attrs(&[("runs", AttrType::Object), ("steady", AttrType::Bool)])
.stateful();

/// What a program changes.
pub struct World {
    pub weight: Variable,
    count: Variable,
    rng: Rng,
    ticks: Attrs,
}

impl World {
    pub fn new(runs: &Arc<AtomicU64>, steady: bool) -> Self {
        static GRADIENT: Once = Once::new();
        GRADIENT.call_once(|| {
            register_gradient(&TICK, Saves::output(1), |b| [b.upstream(0) * b.output(1).stop_gradient()]).unwrap();
        });
        Self {
            weight: Variable::new(Tensor::new([0.4, -0.9])),
            count: Variable::new(Tensor::new(0i64)),
            rng: Rng::new(3),
            ticks: Attrs::new().with("runs", runs.clone()).with("steady", steady),
        }
    }

    pub fn state(&self) -> Vec<Tensor> {
        no_grad(|| vec![self.weight.read(), self.count.read().cast(DType::F64), self.rng.uniform([2], DType::F64)])
    }

    fn holds(&self, test: &Test, registers: &[Tensor]) -> Tensor {
        match test {
            Test::Positive(at) => registers[*at].sum(..).gt(0.1234),
            Test::Drawn => self.rng.uniform([], DType::F64).lt(0.6),
        }
    }

    pub fn run(&self, block: &Block, mut registers: Vec<Tensor>) -> Result<Vec<Tensor>> {
        for statement in &block.statements {
            let made = self.execute(statement, &registers)?;
            registers.extend(made);
        }
        Ok(block.results.iter().map(|&at| registers[at].clone()).collect())
    }

    fn execute(&self, statement: &Statement, r: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(match statement {
            Statement::Unary(op, a) => vec![UNARY[*op](&r[*a])],
            Statement::Binary(op, a, b) => vec![BINARY[*op](&r[*a], &r[*b])],
            Statement::Constant(value) => vec![Tensor::new([*value, 0.0])],
            Statement::Halves(half, a, b) => {
                // No derivative is a sum of halves, whose rounding would depend on the order of its terms. That includes
                // a sum over lanes, so each lane gets a copy of its own.
                let own = r[0].gt(0.0).select(&r[*a], &r[*a]);
                vec![(own.cast(*half) * r[*b].cast(*half).tanh().stop_gradient()).cast(DType::F64)]
            }
            Statement::Read => vec![self.weight.read().sin()],
            Statement::Assign(a) => {
                self.weight.assign(&r[*a]);
                vec![self.weight.read()]
            }
            Statement::Count => {
                self.count.assign_add(1);
                vec![(self.count.read().cast(DType::F64) * 0.3).broadcast_to([2])]
            }
            Statement::Draw(a) => vec![&r[*a] * self.rng.uniform([2], DType::F64)],
            Statement::Check(a) => vec![r[*a].check_numerics("checked")?],
            Statement::Stateful(a) => vec![TICK.run(&[&r[*a]], &self.ticks)?.remove(0)],
            Statement::Cond(test, if_true, if_false) => {
                cond(&self.holds(test, r), || self.run(if_true, r.to_vec()), || self.run(if_false, r.to_vec()))?
            }
            Statement::Scan(start, xs, body) => {
                let rows: Vec<_> = xs.iter().map(|&at| &r[at]).collect();
                let xs = if rows.is_empty() { Tensor::zeros([0, 2], DType::F64) } else { Tensor::stack(&rows, 0) };
                let (state, ys) = scan(start.map(|at| r[at].clone()).to_vec(), xs, |state, x| {
                    let mut next = self.run(body, [r, &state, &[x]].concat())?;
                    let result = next.remove(2);
                    Ok((next, result))
                })?;
                [state, vec![if rows.is_empty() { r[0].clone() } else { ys.sum(0) }]].concat()
            }
            Statement::While(start, test, body) => {
                let start = (Tensor::new(0), start.map(|at| r[at].clone()).to_vec());
                let holds = |(step, state): &(Tensor, Vec<Tensor>)| {
                    step.lt(3).logical_and(self.holds(test, &[r, state].concat()))
                };
                while_loop(start, holds, |(step, state)| {
                    self.run(body, [r, &state].concat()).map(|next| (step + 1, next))
                })?
                .1
            }
        })
    }
}
