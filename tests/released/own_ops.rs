//! A user's ops. The released version runs this file too.

use std::sync::Once;

use gradtape::prelude::*;
use gradtape::{AttrType, Attrs, Op, Saves, register_gradient, register_op};

/// Multiplies by a number that depends on an attribute of every type that can be saved.
static SCALE: Op = Op::new(
    "ScaleByAttributes",
    1..=1,
    |inputs, _| Ok(vec![inputs[0].clone()]),
    |call| Ok(vec![call.input(0) * factor(call.attrs())]),
)
.with_attrs(&[
    ("int", AttrType::Int),
    ("float", AttrType::Float),
    ("bool", AttrType::Bool),
    ("string", AttrType::String),
    ("dtype", AttrType::DType),
    ("shape", AttrType::Shape),
    ("ints", AttrType::Ints),
    ("floats", AttrType::Floats),
    ("bools", AttrType::Bools),
    ("strings", AttrType::Strings),
    ("dtypes", AttrType::DTypes),
    ("shapes", AttrType::Shapes),
]);

pub fn attributes() -> Attrs {
    let singles = Attrs::new().with("int", i64::MIN).with("float", 0.1 + 0.2).with("bool", true);
    let singles = singles.with("string", "a \"β\"\n").with("dtype", DType::BF16).with("shape", vec![2usize, 0]);
    singles
        .with("ints", vec![-1, i64::MAX])
        .with("floats", vec![f64::NEG_INFINITY, 5e-324, -1.5])
        .with("bools", vec![false, true])
        .with("strings", vec![String::new(), "1".to_owned()])
        .with("dtypes", vec![DType::Bool, DType::U8, DType::I32, DType::I64, DType::F16, DType::F32, DType::F64])
        .with("shapes", vec![vec![], vec![3usize]])
}

fn factor(attrs: &Attrs) -> f64 {
    attributes().iter().filter(|&(name, value)| attrs.get(name) == Some(value)).count() as f64 / 8.0
}

const fn cube(name: &'static str) -> Op {
    Op::new(name, 1..=1, |inputs, _| Ok(vec![inputs[0].clone()]), |call| Ok(vec![call.input(0).pow(3.0)]))
}

/// These have names that a later version may well give to ops of its own.
pub static CUBES: [Op; 3] = [cube("Fft"), cube("Iota"), cube("Conj")];

pub fn register() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        register_op(&SCALE).unwrap();
        register_gradient(&SCALE, Saves::NOTHING, |b| [b.upstream(0) * factor(b.attrs())]).unwrap();
        for op in &CUBES {
            register_op(op).unwrap();
            register_gradient(op, Saves::INPUTS, |b| [b.upstream(0) * b.input(0).square() * 3.0]).unwrap();
        }
    });
}
