//! Functions that are traced for a range of sizes.

use gradtape::function::{Function, Graph, OpenAxis, cond, scan, while_loop};
use gradtape::prelude::*;
use gradtape::{Result, Spec};

use crate::{assert_all_close, assert_close, assert_mentions, normal};

type Closure<'a> = &'a dyn Fn(&Tensor) -> Result<Vec<Tensor>>;

/// For a matrix whose rows are open.
fn with_open_rows(rows: OpenAxis, body: Closure) -> Result<Function> {
    Function::trace_open(&[Spec::new([0, 3], DType::F64)], &[rows.at(0, 0)], |x| body(&x[0]))
}

#[cfg(feature = "io")]
fn reloaded(function: &Function) -> Function {
    let path = format!("mem://open-{:?}.safetensors", std::thread::current().id());
    function.save(&path).and_then(|()| Function::load(&path)).unwrap()
}

#[cfg(not(feature = "io"))]
fn reloaded(function: &Function) -> Function {
    function.clone()
}

/// Also at sizes that are not traced, and from a file.
#[track_caller]
fn assert_fits(least: usize, body: Closure) {
    let function = with_open_rows(OpenAxis::new("rows", least..=200), body).unwrap();
    for function in [&function, &reloaded(&function)] {
        for x in [least, least + 1, 7, 45, 111, 200].map(|rows| normal(1, [rows, 3])) {
            assert_all_close(&function.call(&[&x]).unwrap(), &body(&x).unwrap());
        }
    }
}

#[test]
fn attributes_are_fitted() {
    assert_fits(3, &|x| {
        let rows = x.shape()[0];
        let (window, padded) = (rows.min(16), rows.next_multiple_of(8));
        Ok(vec![
            x.reshape([rows * 3]).narrow(0, rows - 1, 2 * rows),
            x.matmul(x.t()).flatten(..),
            x.narrow(0, rows - window, window),
            x.narrow(0, rows / 3, 1),
            x.pad([[0, padded - rows], [0, 0]], 1.0).reshape([padded / 8, 24]),
            x.chunk(3, 0).remove(1),
        ])
    });
}

#[test]
fn constants_are_fitted() {
    assert_fits(1, &|x| {
        let rows = x.shape()[0];
        let positions = Tensor::arange(0, rows, 1, DType::F64).unsqueeze(1);
        Ok(vec![
            x + (positions * Tensor::new([1.0, 0.1, 0.01])).sin(),
            Tensor::ones([rows, rows], DType::F64).tril(0).matmul(x),
            x.sum(0) / rows * (0.3 / (rows as f64).sqrt()),
            x * Tensor::full([rows, 3], 1.0 / (rows + 1) as f64, DType::F64),
            Tensor::new([rows as i64, 3]),
        ])
    });
}

#[test]
fn gradients_hold_down_to_one_row() {
    let (weight, bias) = (Variable::new(normal(2, [1, 3, 3])), Variable::new(normal(3, [1, 3])));
    assert_fits(1, &|x| {
        let tape = GradientTape::new();
        let y = (x.unsqueeze(1).matmul(&weight).squeeze(1) + &bias).tanh();
        let weights = y.attention_weights(&y, AttentionOptions::new().causal(true));
        let loss = weights.matmul(y).square().mean(..);
        Ok(tape.gradient(&loss, [&weight, &bias])?.into())
    });
}

#[test]
fn bodies_are_fitted() {
    assert_fits(1, &|x| {
        let rows = x.shape()[0];
        let slope = grad(x, |x| {
            let (_, sums) = scan(x.mean(0), x.clone(), |sum, row| (&sum * 0.5 + row / rows, sum))?;
            let x = cond(&sums.sum(..).gt(0.0), || sums.flatten(..), || sums.exp().reshape([3 * rows]))?;
            Ok(while_loop(x, |x| x.abs().max(..).gt(0.1), |x| x * 0.5)?.square().sum(..))
        })?;
        Ok(vec![slope, vmap(x.clone(), |row| row.softmax(0))?])
    });
}

#[test]
fn two_axes_and_a_convolution_between_them() -> Result<()> {
    let weight = normal(2, [2, 1, 3, 3]);
    let body =
        |x: &Tensor| grad(x, |x| x.conv2d(&weight, None, ConvOptions::new().stride(2)).flatten(1..).sin().mean(..));
    let axes = [OpenAxis::new("height", 3..=90).at(0, 2), OpenAxis::new("width", 3..=70).at(0, 3)];
    let open = function(|[x]| body(x)).trace_open([&normal(0, [2, 1, 5, 5])], &axes)?;
    for x in [[3, 3], [4, 69], [51, 40], [90, 70]].map(|[height, width]| normal(1, [2, 1, height, width])) {
        assert_close(&open.call(&[&x])?[0], &body(&x)?);
    }
    Ok(())
}

#[test]
fn it_can_be_differentiated_traced_and_mapped() -> Result<()> {
    let (weight, count) = (Variable::new(Tensor::new(2.0)), Variable::new(Tensor::new(0i64)));
    let body = |x: &Tensor| (x * &weight).sin().sum(..) / x.shape()[0];
    let open = with_open_rows(OpenAxis::new("rows", 1..=9), &|x| {
        count.assign_add(x.shape()[0]);
        Ok(vec![body(x)])
    })?;
    let (call, x) = (|x: &Tensor| Ok(open.call(&[x])?.remove(0)), normal(0, [4, 3]));
    assert_close(&grad(&weight, |_| call(&x))?, &grad(&weight, |_| body(&x))?);
    assert_close(&function(|[x]| call(x)).call([&x])?, &body(&x));
    assert_eq!(count.read(), Tensor::new(8i64));

    let pure = with_open_rows(OpenAxis::new("rows", 1..=9), &|x| Ok(vec![body(x)]))?;
    assert_close(&vmap(x.unsqueeze(0), |x| pure.call(&[&x]))?[0], &body(&x).unsqueeze(0));
    let mut graph = Graph::new();
    let parameter = graph.parameter([4, 3], DType::F64);
    let outputs = graph.call(&pure, &[parameter])?;
    assert_close(&graph.finish(&outputs)?.call(&[&x])?[0], &body(&x));
    assert_mentions(pure.decomposed().unwrap_err(), &["open sizes"]);
    Ok(())
}

#[test]
fn a_closure_of_one_size_is_not_differentiated_at_another() -> Result<()> {
    let open = with_open_rows(OpenAxis::new("rows", 1..=9), &|x| {
        let rows = x.shape()[0];
        Ok(vec![custom_gradient([x], |[x]| x.round(), move |b| [b.upstream(0) / rows])])
    })?;
    let x = normal(0, [4, 3]);
    assert_eq!(open.call(&[&x])?, [x.round()]);
    assert_mentions(grad(&x, |x| Ok(open.call(&[x])?[0].sum(..))).unwrap_err(), &["CustomGradient", "open sizes"]);
    Ok(())
}

#[test]
fn other_sizes_are_refused() -> Result<()> {
    let rows = OpenAxis::new("rows", 2..=8).multiple_of(2).at(0, 0).at(1, 0);
    let open = reloaded(&function(|[x, y]| x + y).trace_open([&normal(0, [1, 3]), &normal(0, [1, 1])], &[rows])?);
    let refusal = |x, y| open.call(&[&normal(0, x), &normal(0, y)]).unwrap_err();
    assert_mentions(refusal([10, 3], [10, 1]), &["f64[10, 3]", "rows in 2..=8"]);
    assert_mentions(refusal([3, 3], [3, 1]), &["a multiple of 2"]);
    assert_mentions(refusal([4, 3], [2, 1]), &["argument 1", "rows, here 4"]);
    assert_mentions(refusal([4, 5], [4, 1]), &["f64[4, 5]", "f64[4, 3]"]);
    assert_mentions(open.call(&[]).unwrap_err(), &["2 arguments"]);
    assert_mentions(&open, &["open rows in 2..=8"]);
    Ok(())
}

#[test]
fn what_cannot_be_fitted_is_refused_with_its_line() {
    let refuses = |line: u32, op: &str, body: &dyn Fn(&Tensor, usize) -> Tensor| {
        let error = with_open_rows(OpenAxis::new("rows", 1..=500), &|x| Ok(vec![body(x, x.shape()[0])])).unwrap_err();
        assert_eq!(error.code(), Code::FailedPrecondition);
        assert_mentions(error, &[&format!("{}:{line}:", file!()), op]);
    };
    refuses(line!(), "Split", &|x, _| x.unstack(0).into_iter().sum());
    refuses(line!(), "Exp", &|x, rows| if rows == 1 { x.exp() } else { x.sin() });
    refuses(line!(), "Exp", &|x, rows| if rows == 500 { x.exp() } else { x.sin() });
    refuses(line!(), "Exp", &|x, rows| if rows == 128 { x.exp() } else { x.sin() });
    refuses(line!(), "Mul", &|x, rows| if rows > 1 { x * 2.0 } else { x.clone() }.sin());
    refuses(line!(), "Mul", &|x, rows| x * if rows == 1 { 2.0 } else { 3.0 });
    refuses(line!(), "Mul", &|x, rows| x * (rows as f64).ln());
    refuses(line!(), "MatMul", &|x, rows| Tensor::linspace(0.0, 1.0, rows, DType::F64).matmul(x));
    refuses(line!(), "Slice", &|x, rows| x.narrow(0, 0, rows.isqrt()));
    refuses(line!(), "LayerNorm", &|x, rows| x.layer_norm(1.0, 0.0, 1.0 / rows as f64));
}

#[test]
fn bad_axes_are_refused() {
    let refusal = |axes: &[OpenAxis]| function(|[x]| x.exp()).trace_open([&normal(0, [2])], axes).unwrap_err();
    let axis = |name: &str, range| OpenAxis::new(name, range);
    assert_mentions(refusal(&[axis("n", 0..=4).at(0, 0)]), &["0..=4", "1..="]);
    assert_mentions(refusal(&[axis("n", 1..=usize::MAX).at(0, 0)]), &["must be a part"]);
    assert_mentions(refusal(&[axis("n", 1..=4)]), &["`at`"]);
    assert_mentions(refusal(&[axis("n", 1..=4).at(0, 1)]), &["axis 1 of argument 0", "f64[2]"]);
    assert_mentions(refusal(&[axis("n", 1..=4).at(0, 0).multiple_of(0)]), &["multiples of 0"]);
    assert_mentions(refusal(&[axis("n", 1..=4).at(0, 0), axis("m", 1..=4).at(0, 0)]), &["twice"]);
}

#[cfg(feature = "io")]
#[test]
fn damaged_formulas_give_errors() -> Result<()> {
    use gradtape::io::{TensorFile, write_safetensors};

    let body: Closure = &|x| Ok(vec![x.flatten(..) * Tensor::arange(0, x.numel(), 1, DType::F64) / x.shape()[0]]);
    with_open_rows(OpenAxis::new("rows", 1..=9), body)?.save("mem://formulas")?;
    let file = TensorFile::open("mem://formulas")?;
    let mut tensors = file.read_all()?;
    let text = String::from_utf8(tensors["graph"].to_vec()).unwrap();
    let changes = [
        (r#"["size",0]"#, r#"["size",7]"#),
        (r#"["size",0]"#, r#"["/",1,0]"#),
        (r#"["size",0]"#, r#"["*",9223372036854775807,2]"#),
        (r#""place":1"#, r#""place":9"#),
        (r#""places":[[0,0]]"#, r#""places":[[3,0]]"#),
        (r#""measures":[[0,0]]"#, r#""measures":[[0,5]]"#),
        (r#""multiple":1"#, r#""multiple":0"#),
    ];
    for (from, to) in changes {
        assert!(text.contains(from), "{from} is not in {text}");
        tensors.insert("graph".into(), Tensor::from(text.replace(from, to).into_bytes()));
        write_safetensors("mem://formulas-damaged", &tensors, file.metadata())?;
        assert_eq!(Function::load("mem://formulas-damaged").unwrap_err().code(), Code::DataLoss, "{to}");
    }
    Ok(())
}
