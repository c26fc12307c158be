//! GradBench's messages, and the timing of a call.

use std::hint::black_box;
use std::io::{Write, stdin, stdout};
use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Evaluates one of a problem's functions, by name, on an input.
pub type Problem = fn(&str, &Value) -> Result<Answer>;

/// A field of a JSON object, as the type that its use calls for.
macro_rules! field {
    ($object:expr, $name:literal) => {
        serde_json::from_value($object[$name].clone()).map_err(|error| format!("the input's `{}`: {error}", $name))?
    };
}
pub(crate) use field;

pub struct Answer {
    output: Value,
    times: Vec<Duration>,
}

/// Repeats `run` as often and for as long as the input asks. Its last result is encoded off the clock.
pub fn timed<R>(input: &Value, mut run: impl FnMut() -> R, encode: impl FnOnce(R) -> Result<Value>) -> Result<Answer> {
    let (runs, seconds) = (input["min_runs"].as_u64().unwrap_or(1), input["min_seconds"].as_f64().unwrap_or(0.0));
    let (mut times, mut total) = (Vec::new(), Duration::ZERO);
    loop {
        let start = Instant::now();
        let result = black_box(black_box(&mut run)());
        times.push(start.elapsed());
        total += times[times.len() - 1];
        if times.len() as u64 >= runs && total.as_secs_f64() >= seconds {
            return Ok(Answer { output: encode(result)?, times });
        }
    }
}

/// The encoding of a number, or of lists of them.
pub fn plain(result: impl Into<Value>) -> Result<Value> {
    Ok(result.into())
}

pub fn unknown(function: &str) -> Result<Answer> {
    Err(format!("there is no function `{function}`").into())
}

/// Answers each line of standard input.
pub fn serve(problems: &[(&str, Problem)]) -> Result<()> {
    for line in stdin().lines() {
        let line = line?;
        if line.trim().is_empty() {
            continue;
        }
        let message: Value = serde_json::from_str(&line).map_err(|error| format!("a message is not JSON: {error}"))?;
        let mut response =
            respond(&message, problems).unwrap_or_else(|error| json!({"success": false, "error": error.to_string()}));
        response["id"] = message["id"].clone();
        stdout().write_all(format!("{response}\n").as_bytes())?;
        stdout().flush()?;
    }
    Ok(())
}

fn respond(message: &Value, problems: &[(&str, Problem)]) -> Result<Value> {
    let module = &message["module"];
    let problem = problems.iter().find(|(name, _)| module == name).ok_or(format!("there is no module {module}"));
    Ok(match message["kind"].as_str() {
        Some("start") => json!({"tool": "gradtape"}),
        Some("define") => problem.map(|_| json!({"success": true}))?,
        Some("evaluate") => {
            let (evaluate, function) = (problem?.1, message["function"].as_str().unwrap_or_default());
            // Sizes that do not agree panic, and the session goes on.
            let Answer { output, times } = catch_unwind(|| evaluate(function, &message["input"]))
                .map_err(|panic| panic.downcast::<String>().map_or("it panicked".into(), |message| *message))??;
            let timing = |time: &Duration| json!({"name": "evaluate", "nanoseconds": time.as_nanos() as u64});
            json!({"success": true, "output": output, "timings": Value::from_iter(times.iter().map(timing))})
        }
        _ => json!({}),
    })
}
