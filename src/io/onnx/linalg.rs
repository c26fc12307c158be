//! Elimination and substitution, as loops over the rows of a batch of square matrices.

use super::model::Attribute::{Body, Int};
use super::writer::Value;
use crate::{DType, Spec};

/// One step of such a loop.
#[derive(Clone, Copy)]
struct Turn<'w> {
    /// The row and column that it works on.
    at: Value<'w>,
    /// The numbers of the rows, and of the columns, which broadcast to a matrix.
    positions: [Value<'w>; 2],
    /// The axis of the rows.
    axis: usize,
}

impl<'w> Turn<'w> {
    fn line(self, x: Value<'w>, axis: usize) -> Value<'w> {
        x.with("Gather", &[self.at.reshape(&[1])], vec![("axis", Int(axis as i64))])
    }

    fn row(self, x: Value<'w>) -> Value<'w> {
        self.line(x, self.axis)
    }

    fn column(self, x: Value<'w>) -> Value<'w> {
        self.line(x, self.axis + 1)
    }

    /// Which rows and which columns stand in a relation to the one of this step.
    fn are(self, relation: &'static str) -> [Value<'w>; 2] {
        self.positions.map(|positions| positions.compare(relation, self.at))
    }
}

type Step<'a, 'w> = &'a dyn Fn(Turn<'w>, &[Value<'w>]) -> Vec<Value<'w>>;

/// The state after a step for each row of `matrices`.
fn for_each_row<'w>(matrices: Value<'w>, start: &[Value<'w>], is_backward: bool, step: Step<'_, 'w>) -> Vec<Value<'w>> {
    let (writer, axis) = (matrices.writer, matrices.rank() - 2);
    let (count, specs) = (matrices.shape()[axis], Vec::from_iter(start.iter().map(|it| it.spec())));
    let positions = [writer.iota(count).unsqueeze(1), writer.iota(count)];
    let counters = [Spec::scalar(DType::I64), Spec::scalar(DType::Bool)];
    let block = writer.block(&[&counters, &specs[..]].concat(), &mut |state| {
        let at = if is_backward { writer.int(count as i64 - 1) - state[0] } else { state[0] };
        let next = step(Turn { at, positions, axis }, &state[2..]).into_iter().zip(&specs);
        Ok([state[1]].into_iter().chain(next.map(|(value, spec)| value.of_shape(spec.shape()))).collect())
    });
    let body = vec![("body", Body(block.expect("no step is refused").0))];
    let inputs = [&[writer.int(count as i64), writer.absent()], start].concat();
    writer.step("Loop", &inputs, body, &Vec::from_iter(specs.iter().map(Spec::dtype)))
}

pub(super) fn solve_triangular<'w>(a: Value<'w>, b: Value<'w>, upper: bool) -> Value<'w> {
    let triangle = a.with("Trilu", &[], vec![("upper", Int(upper.into()))]);
    let step: Step<'_, 'w> = &|turn, x| {
        let row = turn.row(triangle);
        let solved = (turn.row(b) - row.op("MatMul", x)) / turn.column(row);
        vec![turn.are("Equal")[0].select(solved, x[0])]
    };
    for_each_row(a, &[a.writer.full(0.0, &b.spec())], upper, step)[0]
}

pub(super) fn cholesky<'w>(a: Value<'w>) -> Value<'w> {
    let step: Step<'_, 'w> = &|turn, state| {
        let (a, column) = (state[0], turn.column(state[0]));
        let factor = turn.are("Less")[0].select(a.number(0.0), column / turn.row(column).op("Sqrt", &[]));
        let across = factor.permute(&Vec::from_iter((0..turn.axis).chain([turn.axis + 1, turn.axis])));
        vec![turn.are("Equal")[1].select(factor, turn.are("Greater")[1].select(a - factor * across, a))]
    };
    for_each_row(a, &[a], false, step)[0]
}

pub(super) fn lu<'w>(a: Value<'w>) -> Vec<Value<'w>> {
    let (writer, shape) = (a.writer, a.shape());
    let (batch, count) = (&shape[..shape.len() - 2], shape[shape.len() - 1]);
    let step: Step<'_, 'w> = &|turn, state| {
        let ([rows, _], along_rows) = (turn.positions, || vec![("axis", Int(turn.axis as i64))]);
        let sizes = turn.are("Less")[0].select(a.number(-1.0), turn.column(state[0]).op("Abs", &[]));
        let largest = sizes.giving(DType::I64, "ArgMax", &[], along_rows());
        let swap = turn.are("Equal")[0].select(largest, rows.compare("Equal", largest).select(turn.at, rows));
        let swapped = state[0].with("GatherElements", &[swap.expand(&shape)], along_rows());

        let (column, [is_below, is_right]) = (turn.column(swapped), turn.are("Greater"));
        let factor = turn.row(column).is("Equal", 0.0).select(column, column / turn.row(column));
        let eliminated = is_right.select(swapped - factor * turn.row(swapped), swapped);
        vec![
            is_below.select(turn.are("Equal")[1].select(factor, eliminated), swapped),
            state[1].with("GatherElements", &[swap], along_rows()),
            largest.compare("Equal", turn.at).select(state[2], state[2].op("Neg", &[])),
        ]
    };
    let order = writer.iota(count).unsqueeze(1).expand(&[batch, &[count, 1]].concat());
    let sign = writer.full(1.0, &a.spec().with_shape([batch, &[1, 1]].concat()));
    let last = for_each_row(a, &[a, order, sign], false, step);
    vec![last[0], last[1].reshape(&shape[..shape.len() - 1]), last[2].reshape(batch)]
}
