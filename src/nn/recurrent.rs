//! LSTM and GRU.

use super::{Dropout, Mode, init};
use crate::error::OrPanic;
use crate::{DType, Module, Rng, State, Tensor, Variable};

/// The shape of an [`Lstm`] or a [`Gru`]. The default is one layer that runs forwards.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RecurrentOptions {
    layers: usize,
    directions: usize,
    dropout: Dropout,
}

impl Default for RecurrentOptions {
    fn default() -> Self {
        Self { layers: 1, directions: 1, dropout: Dropout::new(0.0) }
    }
}

impl RecurrentOptions {
    /// The default.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many layers are stacked, each reading the outputs of the one before.
    ///
    /// # Panics
    /// If it is 0.
    #[track_caller]
    pub fn layers(self, layers: usize) -> Self {
        assert!(layers > 0, "a recurrent network needs at least one layer");
        Self { layers, ..self }
    }

    /// Whether each layer also runs backwards in time, which doubles its output features.
    pub fn bidirectional(self, bidirectional: bool) -> Self {
        Self { directions: 1 + usize::from(bidirectional), ..self }
    }

    /// Dropout between layers.
    ///
    /// # Panics
    /// Unless `probability` is from 0 to 1.
    #[track_caller]
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: Dropout::new(probability), ..self }
    }
}

/// A long short-term memory, with PyTorch's variables: `weight_ih_l0`, `bias_hh_l1_reverse` and so on.
///
/// ```
/// use gradtape::nn::{Lstm, Mode, RecurrentOptions};
/// use gradtape::prelude::*;
///
/// let lstm = Lstm::new(5, 8, RecurrentOptions::new().layers(2), &Rng::new(0));
/// let x = Tensor::zeros([3, 10, 5], DType::F32);
/// let (outputs, [hidden, cell]) = lstm.forward(&x, None, Mode::Eval);
/// assert_eq!((outputs.shape(), hidden.shape()), (&[3, 10, 8][..], &[2, 3, 8][..]));
/// let (later_outputs, _) = lstm.forward(&x, Some(&[hidden, cell]), Mode::Eval);
/// ```
#[derive(Clone, Debug)]
pub struct Lstm(Stack);

impl Lstm {
    /// A network whose variables are all uniform within `1 / sqrt(hidden)`.
    pub fn new(inputs: usize, hidden: usize, options: RecurrentOptions, rng: &Rng) -> Self {
        Self(Stack::new(inputs, hidden, 4, options, rng))
    }

    /// Runs over `[batch, time, inputs]`, and returns `[batch, time, directions * hidden]` with the last state.
    ///
    /// A state is the hidden and the cell values, each `[layers * directions, batch, hidden]`. `None` means zeros.
    ///
    /// # Panics
    /// If a shape or dtype is not the network's, or there are no time steps.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, state: Option<&[Tensor; 2]>, mode: Mode) -> (Tensor, [Tensor; 2]) {
        self.0.run(x, None, state, mode, lstm_step)
    }

    /// The same for sequences that are padded at their ends, whose `lengths` are `[batch]` integers. Padding changes
    /// nothing: its outputs are zeros, and the last state is that at each sequence's own end.
    ///
    /// # Panics
    /// As `forward`, and if a length is negative or past the end.
    #[track_caller]
    pub fn forward_padded(
        &self,
        x: &Tensor,
        lengths: &Tensor,
        state: Option<&[Tensor; 2]>,
        mode: Mode,
    ) -> (Tensor, [Tensor; 2]) {
        self.0.run(x, Some(lengths), state, mode, lstm_step)
    }
}

fn lstm_step(from_input: &Tensor, from_hidden: Tensor, [_, cell]: &[Tensor; 2]) -> [Tensor; 2] {
    let [input, forget, candidate, output] = gates(&(from_hidden + from_input));
    let cell = forget.sigmoid() * cell + input.sigmoid() * candidate.tanh();
    [output.sigmoid() * cell.tanh(), cell]
}

/// A gated recurrent unit, with PyTorch's variables: `weight_ih_l0`, `bias_hh_l1_reverse` and so on.
#[derive(Clone, Debug)]
pub struct Gru(Stack);

impl Gru {
    /// A network whose variables are all uniform within `1 / sqrt(hidden)`.
    pub fn new(inputs: usize, hidden: usize, options: RecurrentOptions, rng: &Rng) -> Self {
        Self(Stack::new(inputs, hidden, 3, options, rng))
    }

    /// Runs over `[batch, time, inputs]`, and returns `[batch, time, directions * hidden]` with the last state.
    ///
    /// A state is `[layers * directions, batch, hidden]`. `None` means zeros.
    ///
    /// # Panics
    /// If a shape or dtype is not the network's, or there are no time steps.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, state: Option<&Tensor>, mode: Mode) -> (Tensor, Tensor) {
        let (outputs, [hidden]) = self.0.run(x, None, state.map(std::array::from_ref), mode, gru_step);
        (outputs, hidden)
    }

    /// The same for sequences that are padded at their ends, as [`Lstm::forward_padded`] describes.
    #[track_caller]
    pub fn forward_padded(&self, x: &Tensor, lengths: &Tensor, state: Option<&Tensor>, mode: Mode) -> (Tensor, Tensor) {
        let (outputs, [hidden]) = self.0.run(x, Some(lengths), state.map(std::array::from_ref), mode, gru_step);
        (outputs, hidden)
    }
}

fn gru_step(from_input: &Tensor, from_hidden: Tensor, [hidden]: &[Tensor; 1]) -> [Tensor; 1] {
    let ([reset, update, new], [hidden_reset, hidden_update, hidden_new]) = (gates(from_input), gates(&from_hidden));
    let candidate = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh();
    [(update + hidden_update).sigmoid() * (hidden - &candidate) + candidate]
}

fn gates<const N: usize>(joined: &Tensor) -> [Tensor; N] {
    joined.split(vec![joined.shape()[1] / N; N], 1).try_into().expect("one part for each size")
}

/// One time step: the next state, from the gates' terms that are due to the input and to the hidden values.
type Recurrence<const N: usize> = fn(&Tensor, Tensor, &[Tensor; N]) -> [Tensor; N];

const NAMES: [&str; 4] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];

#[derive(Clone, Debug)]
struct Stack {
    /// For each layer and then each direction, the variables of [`NAMES`].
    cells: Vec<[Variable; 4]>,
    options: RecurrentOptions,
}

impl Stack {
    fn new(inputs: usize, hidden: usize, gates: usize, options: RecurrentOptions, rng: &Rng) -> Self {
        let cell = |index| {
            let (rows, inputs) =
                (gates * hidden, if index < options.directions { inputs } else { options.directions * hidden });
            [&[rows, inputs][..], &[rows, hidden], &[rows], &[rows]]
                .map(|shape| Variable::new(init::scaled_to(hidden, shape, rng)))
        };
        Self { cells: (0..options.layers * options.directions).map(cell).collect(), options }
    }

    #[track_caller]
    fn run<const N: usize>(
        &self,
        x: &Tensor,
        lengths: Option<&Tensor>,
        state: Option<&[Tensor; N]>,
        mode: Mode,
        step: Recurrence<N>,
    ) -> (Tensor, [Tensor; N]) {
        let &[batch, time @ (1..), _] = x.shape() else {
            panic!("a recurrent layer needs [batch, time, features] with some time steps, but got {:?}", x.shape())
        };
        let shape = [self.cells.len(), batch, self.cells[0][1].shape()[1]];
        let first = state
            .cloned()
            .unwrap_or_else(|| std::array::from_fn(|_| Tensor::zeros(shape, x.dtype()).to_device(&x.device())));
        for given in &first {
            assert!(given.shape() == shape, "the recurrent state must be {shape:?}, but is {:?}", given.shape());
        }
        let first = first.map(|part| part.unstack(0));

        // Time comes first inside, so that each step's rows are together.
        let (mut x, mut last) = (x.transpose(0, 1), Vec::new());
        let real = lengths.map(|lengths| real_steps(lengths, time, batch).placed_like(&x));
        if let Some(real) = &real {
            // Even a NaN in the padding must not reach the weights' gradients.
            x = real.select(x, 0.0);
        }
        for (layer, cells) in self.cells.chunks(self.options.directions).enumerate() {
            if layer > 0 {
                x = self.options.dropout.forward(&x, mode);
            }
            let mut outputs = Vec::new();
            for (direction, cell) in cells.iter().enumerate() {
                let mut state = first.each_ref().map(|part| part[last.len()].clone());
                outputs.push(sweep(cell, &x, real.as_ref(), &mut state, direction == 1, step));
                last.push(state);
            }
            x = if outputs.len() == 1 { outputs.remove(0) } else { Tensor::concat(&outputs, -1) };
        }
        let stacked =
            |part| Tensor::stack(&last.iter().map(|state: &[_; N]| &state[part]).collect::<Vec<&Tensor>>(), 0);
        (x.transpose(0, 1), std::array::from_fn(stacked))
    }
}

/// `[time, batch, 1]`, and false for padding.
#[track_caller]
fn real_steps(lengths: &Tensor, time: usize, batch: usize) -> Tensor {
    let fits = lengths.dtype().is_integer() && lengths.shape() == [batch];
    assert!(fits, "the lengths must be [{batch}] integers, but are {}", lengths.spec());
    let lengths = lengths.check_range(0.0, time as f64, "lengths").or_panic().cast(DType::I64);
    lengths.positions(time).reshape([time, 1, 1]).lt(lengths.reshape([batch, 1]))
}

/// Runs one cell over `[time, batch, features]`, and returns its hidden values at each time.
#[track_caller]
fn sweep<const N: usize>(
    cell: &[Variable; 4],
    x: &Tensor,
    real: Option<&Tensor>,
    state: &mut [Tensor; N],
    backwards: bool,
    step: Recurrence<N>,
) -> Tensor {
    let [weight_ih, weight_hh, bias_ih, bias_hh] = cell.each_ref().map(Variable::read);
    // The inputs' terms need no state, so they are one large product. Each is replaced by the output of its step.
    let mut steps = x.linear(weight_ih, bias_ih).unstack(0);
    let (len, real_at) = (steps.len(), real.map(|real| real.unstack(0)));
    for time in (0..len).map(|index| if backwards { len - 1 - index } else { index }) {
        let next = step(&steps[time], state[0].linear(&weight_hh, &bias_hh), state);
        *state = match &real_at {
            Some(real) => std::array::from_fn(|part| real[time].select(&next[part], &state[part])),
            None => next,
        };
        steps[time] = state[0].clone();
    }
    match real {
        Some(real) => real.select(Tensor::stack(&steps, 0), 0.0),
        None => Tensor::stack(&steps, 0),
    }
}

fn name(options: RecurrentOptions, position: usize) -> String {
    let cell = position / NAMES.len();
    let suffix = if cell % options.directions == 1 { "_reverse" } else { "" };
    format!("{}_l{}{suffix}", NAMES[position % NAMES.len()], cell / options.directions)
}

macro_rules! modules {
    ($($type:ident),+) => {$(
        impl Module for $type {
            fn visit(&self, prefix: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
                for (position, variable) in self.0.cells.iter().flatten().enumerate() {
                    variable.visit_as(prefix, &name(self.0.options, position), visitor);
                }
            }

            fn visit_mut(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
                for (position, variable) in self.0.cells.iter_mut().flatten().enumerate() {
                    variable.visit_mut_as(prefix, &name(self.0.options, position), visitor);
                }
            }
        }
    )+};
}

modules!(Lstm, Gru);
