//! The workloads on published architectures, which are run eagerly.

use gradtape::DType::{BF16, F32};

use super::llama::{decode, lora};
use super::models::Builder;
use super::resnet::resnet;

pub const PUBLISHED: [(&str, Builder); 6] = [
    ("decode", |data| decode(data, F32)),
    ("lora", |data| lora(data, F32)),
    ("resnet", |data| resnet(data, F32)),
    ("decode_bf16", |data| decode(data, BF16)),
    ("lora_bf16", |data| lora(data, BF16)),
    ("resnet_bf16", |data| resnet(data, BF16)),
];
