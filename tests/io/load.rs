//! Loading tensors into a module.

use gradtape::io::{LoadOptions, TensorFile, load_tensors};
use gradtape::prelude::*;
use gradtape::{Code, Error};

use crate::{assert_fails, copy_folder, fixture, put, ramp};

struct Layer {
    weight: Variable,
    bias: Variable,
}
module!(Layer { weight, bias });

struct Model {
    body: Vec<Layer>,
}
module!(Model { body });

fn layer() -> Layer {
    let zeros = |shape: &[usize]| Variable::new(Tensor::zeros(shape, DType::F32));
    Layer { weight: zeros(&[3, 2]), bias: zeros(&[]) }
}

fn is_untouched(module: &dyn Module) -> bool {
    module.named_variables().iter().all(|(_, variable)| variable.read() == variable.read().zeros_like())
}

fn ones(shape: &[usize]) -> Tensor {
    Tensor::ones(shape, DType::F32)
}

#[test]
fn every_problem_is_listed_and_nothing_changes() {
    let model = Model { body: vec![layer(), layer(), layer()] };
    let tensors = [
        ("body.0.weight", ones(&[3, 2])),
        ("body.0.weight", ones(&[3, 2])),
        ("body.0.bias", Tensor::new(1.0)),
        ("body.1.weight", ones(&[2, 3])),
        ("body.2.weight", ones(&[])),
        ("head", ones(&[])),
    ];
    let error = load_tensors(&model, tensors, &LoadOptions::new()).unwrap_err();
    let expected = "the tensors do not fit the module, so nothing was loaded
  given twice: body.0.weight is also given by body.0.weight
  missing: body.1.bias, body.2.bias
  of another dtype (see `LoadOptions::cast`): body.0.bias is f64 for f32
  of another shape: body.1.weight is [2, 3] for [3, 2], body.2.weight is [] for [3, 2]
  unexpected: head";
    assert_eq!((error.code(), error.message()), (Code::InvalidArgument, expected));
    assert!(is_untouched(&model));
}

#[test]
fn patterns_match_whole_names() {
    let model = Model { body: vec![layer(), layer()] };
    let tensors = [("body.0.weight", ones(&[3, 2])), ("body.1.weight", ones(&[3, 2])), ("step", ones(&[]))];
    let load = |missing| {
        load_tensors(&model, tensors.clone(), &LoadOptions::new().allow_missing(missing).allow_unexpected("step"))
    };
    for pattern in ["", "bias", "body", "body.0.*", "*.bia", "*bias*bias", "body.*.*.bias"] {
        assert_fails(load(pattern), Code::InvalidArgument, &["missing"]);
    }
    for pattern in ["*", "*.bias", "body.*", "b*y.*.b**s"] {
        let report = load(pattern).unwrap();
        assert_eq!([report.missing.join(" "), report.unused.join(" ")], ["body.0.bias body.1.bias", "step"]);
    }
    assert_eq!(model.body[1].weight.read(), ones(&[3, 2]));
}

/// Takes the tensor `weight_name` of the TensorFlow fixture for the weight, and its scalar for the bias.
fn from_checkpoint(weight_name: &str) -> LoadOptions<'_> {
    let rename = move |stored: &str| match stored.split('/').next() {
        Some("scalar") => Some("bias".to_owned()),
        name => (name == Some(weight_name)).then(|| "weight".to_owned()),
    };
    LoadOptions::new().rename(rename).transform(|name, t| if name == "weight" { t.transpose(0, 1) } else { t })
}

#[test]
fn hooks_rename_transpose_and_cast() {
    let (layer, file) = (layer(), TensorFile::open(fixture("checkpoints")).unwrap());
    let uncast = file.load_into(&layer, &from_checkpoint("bf16"));
    assert_fails(uncast, Code::InvalidArgument, &["v1-2.index", "weight (stored as bf16/", "is bf16 for f32"]);
    assert_fails(file.load_into(&layer, &from_checkpoint("int16").cast(true)), Code::InvalidArgument, &["is int16"]);
    let report = file.load_into(&layer, &from_checkpoint("bf16").cast(true)).unwrap();
    assert_eq!(layer.weight.read(), ramp(&[2, 3], DType::F32).transpose(0, 1));
    assert_eq!(report.unused.len(), file.entries().len() - 2);
}

#[test]
fn a_failing_hook_or_a_damaged_tensor_changes_nothing() {
    let layer = layer();
    copy_folder(fixture("checkpoints"), "mem://load");
    let file = TensorFile::open("mem://load").unwrap();
    let refuse_bias =
        |name: &str, t: Tensor| if name == "bias" { Err(Error::new(Code::Aborted, "no")) } else { Ok(t.t()) };
    assert_fails(file.load_into(&layer, &from_checkpoint("f32").transform(refuse_bias)), Code::Aborted, &["scalar/"]);
    put("mem://load/modèle.v1-2.data-00000-of-00001", &[0; 2000]);
    assert_fails(file.load_into(&layer, &from_checkpoint("f32")), Code::DataLoss, &["checksum"]);
    assert!(is_untouched(&layer));
}

#[test]
fn variables_stay_on_their_device_and_can_be_saved_from_it() {
    let (layer, device) = (layer(), gradtape::device::Device::cpu(1));
    device.place(&layer).unwrap();
    TensorFile::open(fixture("checkpoints")).unwrap().load_into(&layer, &from_checkpoint("f32")).unwrap();
    let weight = layer.weight.read();
    assert_eq!([weight.device(), layer.bias.read().device()], [device.clone(), device]);
    gradtape::io::write_npy("mem://device.npy", &weight).unwrap();
    assert_eq!(gradtape::io::read_npy("mem://device.npy").unwrap(), ramp(&[2, 3], DType::F32).t());
    assert_fails(gradtape::io::dlpack::export(&weight), Code::InvalidArgument, &["CPU:1"]);
}

#[test]
fn a_tied_variable_needs_one_name_and_one_value() {
    let shared = Variable::new(Tensor::new(0.0));
    let tied = Layer { weight: shared.clone(), bias: shared.clone() };
    let load = |values: &[(&str, f64)]| {
        load_tensors(&tied, values.iter().map(|&(name, value)| (name, Tensor::new(value))), &LoadOptions::new())
    };
    assert!(load(&[("bias", 1.0)]).unwrap().missing.is_empty());
    assert_fails(load(&[("weight", 2.0), ("bias", 3.0)]), Code::InvalidArgument, &["bias is tied to weight"]);
    assert_eq!(shared.read().item::<f64>(), 1.0);
    load(&[("weight", f64::NAN), ("bias", f64::NAN)]).unwrap();
    assert!(shared.read().item::<f64>().is_nan());
}

#[test]
fn a_tensor_of_a_dtype_that_we_lack_is_unexpected_too() {
    let header = r#"{"scale":{"dtype":"I8","shape":[1],"data_offsets":[0,1]}}"#;
    put("mem://quantised.safetensors", &crate::safetensors(header, &[1]));
    let (file, lenient) =
        (TensorFile::open("mem://quantised.safetensors").unwrap(), LoadOptions::new().allow_missing("*"));
    assert_fails(file.load_into(&layer(), &lenient), Code::InvalidArgument, &["unexpected: scale"]);
    assert_eq!(file.load_into(&layer(), &lenient.allow_unexpected("scale")).unwrap().unused, ["scale"]);

    let error = TensorFile::open(fixture("checkpoints")).unwrap().load_into(&layer(), &LoadOptions::new()).unwrap_err();
    assert!(error.message().contains("int16/") && !error.message().contains("_OBJECT_GRAPH"), "{error}");
}

#[test]
fn a_cast_may_round_but_not_overflow() {
    let load = |value: Tensor, dtype| {
        let variable = || Variable::new(Tensor::zeros([], dtype));
        let layer = Layer { weight: variable(), bias: variable() };
        load_tensors(&layer, [("bias", value)], &LoadOptions::new().cast(true).allow_missing("weight"))
    };
    for (value, dtype) in
        [(Tensor::new(1i64 << 40), DType::I32), (Tensor::new(-1), DType::U8), (Tensor::new(f64::NAN), DType::I64)]
    {
        assert_fails(load(value, dtype), Code::InvalidArgument, &["out of range: bias"]);
    }
    for (value, dtype) in
        [(Tensor::new(2.5), DType::I32), (Tensor::new(f64::NAN), DType::F16), (Tensor::new(7), DType::Bool)]
    {
        load(value, dtype).unwrap();
    }
}

#[cfg(feature = "train")]
#[test]
fn a_batch_norm_needs_no_count_of_batches() {
    let model = gradtape::nn::Sequential::new().layer(gradtape::nn::BatchNorm::new(2));
    let tensors = ["0.weight", "0.bias", "0.running_mean", "0.running_var"].map(|name| (name, ones(&[2])));
    assert_eq!(load_tensors(&model, tensors.clone(), &LoadOptions::new()).unwrap().missing, ["0.num_batches_tracked"]);
    assert_fails(
        load_tensors(&model, tensors[..3].to_vec(), &LoadOptions::new()),
        Code::InvalidArgument,
        &["running_var"],
    );
}
