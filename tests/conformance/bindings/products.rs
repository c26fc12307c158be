use gradtape::prelude::*;
use serde_json::Value;

use super::bindings;
use crate::arguments::Arguments;

pub fn bias(a: &Arguments) -> Option<Tensor> {
    a.inputs.get(2).cloned()
}

pub fn conv(a: &Arguments) -> ConvOptions {
    let lengths = |name, default: i64| a.or(name, vec![default]);
    let options = ConvOptions::new()
        .stride(lengths("stride", 1))
        .dilation(lengths("dilation", 1))
        .output_padding(lengths("output_padding", 0))
        .groups(a.count("groups").unwrap_or(1));
    match a.optional::<Value>("padding").as_ref().and_then(Value::as_str) {
        Some("same") => options.same_padding(),
        Some("valid") => options,
        _ => options.padding(lengths("padding", 0)),
    }
}

fn attention(a: &Arguments) -> AttentionOptions {
    let options = AttentionOptions::new().causal(a.or("causal", false));
    let options = a.inputs.get(3).into_iter().fold(options, AttentionOptions::mask);
    a.optional("scale").into_iter().fold(options, AttentionOptions::scale)
}

bindings! { |a|
    matmul => a[0].matmul(&a[1]);
    linear => a[0].linear(&a[1], bias(a));
    einsum => Tensor::einsum(&a.get::<String>("equation"), a.inputs);
    conv1d => a[0].conv1d(&a[1], bias(a), conv(a));
    conv2d => a[0].conv2d(&a[1], bias(a), conv(a));
    conv_transpose1d => a[0].conv_transpose1d(&a[1], bias(a), conv(a));
    conv_transpose2d => a[0].conv_transpose2d(&a[1], bias(a), conv(a));
    attention => a[0].attention(&a[1], &a[2], attention(a));
}
