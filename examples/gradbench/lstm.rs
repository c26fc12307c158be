//! An LSTM whose weight matrices are diagonal: a long loop over a few scalars, in reverse mode.

use gradtape::scalar::{Real, grad};
use serde_json::Value;

use crate::protocol::{Answer, Result, field, plain, timed, unknown};

/// One step of a layer. It has the weights of four gates and then their biases, and a hidden state and then a cell.
fn step<T: Real>(layer: &[T], state: &mut [T], signal: &mut [T], gates: &mut Vec<T>) {
    let width = signal.len();
    let ((weights, biases), (hidden, cell)) = (layer.split_at(4 * width), state.split_at_mut(width));
    gates.clear();
    for input in [&*signal, hidden, signal, hidden] {
        gates.extend_from_slice(input);
    }
    for ((gate, &weight), &bias) in gates.iter_mut().zip(weights).zip(biases) {
        *gate = *gate * weight + bias;
    }
    let (valves, change) = gates.split_at_mut(3 * width);
    valves.iter_mut().for_each(|gate| *gate = gate.sigmoid());
    change.iter_mut().for_each(|gate| *gate = gate.tanh());
    let (forget, admit, emit) = (&valves[..width], &valves[width..2 * width], &valves[2 * width..]);
    for i in 0..width {
        cell[i] = cell[i] * forget[i] + admit[i] * change[i];
    }
    for i in 0..width {
        hidden[i] = emit[i] * cell[i].tanh();
    }
    signal.copy_from_slice(hidden);
}

/// The parameters are the layers, and then the input's weights and the output's weights and biases.
fn loss<T: Real>(parameters: &[T], state: &[f64], sequence: &[Vec<f64>]) -> T {
    let width = sequence[0].len();
    let (layers, ends) = parameters.split_at(parameters.len() - 3 * width);
    let mut state: Vec<T> = state.iter().copied().map(T::of).collect();
    let (mut signal, mut gates, mut total) = (vec![T::zero(); width], Vec::new(), T::zero());
    for (current, next) in sequence.iter().zip(&sequence[1..]) {
        for i in 0..width {
            signal[i] = ends[i] * current[i];
        }
        for (layer, state) in layers.chunks(8 * width).zip(state.chunks_mut(2 * width)) {
            step(layer, state, &mut signal, &mut gates);
        }
        for i in 0..width {
            signal[i] = signal[i] * ends[width + i] + ends[2 * width + i];
        }
        let normaliser = (signal.iter().map(|it| it.exp()).sum::<T>() + 2.0).ln();
        total += signal.iter().zip(next).map(|(&score, &bit)| (score - normaliser) * bit).sum();
    }
    -total / ((sequence.len() - 1) * width) as f64
}

pub fn evaluate(function: &str, input: &Value) -> Result<Answer> {
    let [layers, ends, state, sequence]: [Vec<Vec<f64>>; 4] = [
        field!(input, "main_params"),
        field!(input, "extra_params"),
        field!(input, "state"),
        field!(input, "sequence"),
    ];
    let (parameters, state) = ([layers, ends].concat().concat(), state.concat());
    match function {
        "objective" => timed(input, || loss(&parameters, &state, &sequence), plain),
        "jacobian" => timed(input, || grad(&parameters, |parameters| loss(parameters, &state, &sequence)), plain),
        _ => unknown(function),
    }
}
