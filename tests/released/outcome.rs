//! All that can be seen of a function from outside. The released version runs this file too.

use std::collections::BTreeMap;

use gradtape::Result;
use gradtape::function::Function;
use gradtape::prelude::*;

pub type Named = BTreeMap<String, Tensor>;
pub type Body = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>>;

/// A function, or the eager code that it was traced from, with its variables as they were when it was saved.
pub struct Subject {
    pub body: Body,
    pub variables: Vec<Variable>,
}

impl From<Function> for Subject {
    fn from(function: Function) -> Self {
        let variables = function.variables().to_vec();
        Self { body: Box::new(move |arguments| function.call(&arguments.iter().collect::<Vec<_>>())), variables }
    }
}

/// A way to look at a subject, given the arguments of each call. It leaves the subject's variables changed.
pub type Probe = fn(&Subject, &[Vec<Tensor>]) -> Result<Named>;

pub const PROBES: [(&str, Probe); 3] = [("values", values), ("gradients", gradients), ("tangents", tangents)];

/// The results of each call in turn, and then each variable, under a name that says all else about it.
fn values(subject: &Subject, calls: &[Vec<Tensor>]) -> Result<Named> {
    let mut seen = Named::new();
    for (call, arguments) in calls.iter().enumerate() {
        seen.extend(numbered(&format!("call {call}, result"), (subject.body)(arguments)?));
    }
    for (index, it) in subject.variables.iter().enumerate() {
        let (name, trainable, buffer) = (it.name().unwrap_or_default(), it.is_trainable(), it.is_buffer());
        seen.insert(format!("variable {index} `{name}`, trainable {trainable}, buffer {buffer}"), it.read());
    }
    Ok(seen)
}

/// Two orders of gradient, for the float arguments and the trainable variables.
fn gradients(subject: &Subject, calls: &[Vec<Tensor>]) -> Result<Named> {
    let weights: Vec<_> = subject.variables.iter().filter(|it| it.is_trainable()).cloned().collect();
    let mut seen = Named::new();
    for (call, arguments) in calls.iter().enumerate() {
        let (tape, sources) = (GradientTape::new(), floats(arguments));
        tape.watch(&sources);
        let mut latest = (subject.body)(arguments)?;
        for order in 1..=2 {
            let of_weights = gradient(&tape, &latest, OrZeros(&weights))?;
            latest = [gradient(&tape, &latest, OrZeros(&sources))?, of_weights].concat();
            seen.extend(numbered(&format!("call {call}, order {order}, source"), latest.clone()));
        }
    }
    Ok(seen)
}

fn tangents(subject: &Subject, calls: &[Vec<Tensor>]) -> Result<Named> {
    let mut seen = Named::new();
    for (call, arguments) in calls.iter().enumerate() {
        let (forward, sources) = (ForwardAccumulator::new(), floats(arguments));
        forward.watch(&sources, sources.iter().map(seed).collect::<Vec<_>>());
        let results = floats(&(subject.body)(arguments)?);
        seen.extend(numbered(&format!("call {call}, result"), forward.jvp(OrZeros(&results))?));
    }
    Ok(seen)
}

/// The gradient of a fixed, uneven sum of the float targets.
pub fn gradient<S: gradtape::Sources>(tape: &GradientTape, targets: &[Tensor], sources: S) -> Result<S::Gradient> {
    let targets = floats(targets);
    let seeds: Vec<_> = targets.iter().map(seed).collect();
    tape.gradient_retained(targets.iter().zip(&seeds).map(|(y, g)| Seeded(y, g)).collect::<Vec<_>>(), sources)
}

pub fn seed(like: &Tensor) -> Tensor {
    let values = (0..like.numel()).map(|at| ((at * 5 % 11) as f64 - 3.5) / 8.0).collect();
    Tensor::from_vec(values, like.shape()).unwrap().cast(like.dtype())
}

pub fn floats(tensors: &[Tensor]) -> Vec<Tensor> {
    tensors.iter().filter(|tensor| tensor.dtype().is_float()).cloned().collect()
}

pub fn numbered(label: &str, tensors: Vec<Tensor>) -> impl Iterator<Item = (String, Tensor)> {
    tensors.into_iter().enumerate().map(move |(index, tensor)| (format!("{label} {index}"), tensor))
}

/// The first difference. Floats may differ by `tolerance`, relative to the largest in their tensor, or to 1.
pub fn difference(got: &Named, want: &Named, tolerance: f64) -> Option<String> {
    if !got.keys().eq(want.keys()) {
        return Some(format!("it has {:?}, not {:?}", got.keys(), want.keys()));
    }
    let is_close = |got: &Tensor, want: &Tensor| {
        let [got, want] = [got, want].map(|x| x.cast(DType::F64).to_vec::<f64>());
        let scale = want.iter().filter(|x| x.is_finite()).fold(1.0, |largest, x| x.abs().max(largest));
        got.iter().zip(want).all(|(&got, want)| got == want || (got - want).abs() <= tolerance * scale)
    };
    got.iter().zip(want.values()).find_map(|((name, got), want)| {
        let is_same =
            got.spec() == want.spec() && if want.dtype().is_float() { is_close(got, want) } else { got == want };
        (!is_same).then(|| format!("{name} is {got:?}, not {want:?}"))
    })
}
