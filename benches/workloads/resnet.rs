//! ResNet-18 with random weights, as `peers/time_models.py` defines it. `--scale` changes every size.

use gradtape::nn::{BatchNorm, Conv2d, Linear};
use gradtape::optim::AdamW;
use gradtape::prelude::*;
use gradtape::{ConvOptions, Pool};

use super::data::Data;
use super::models::{Workload, training};

struct ResNet {
    stem: Normed,
    blocks: Vec<Residual>,
    head: Linear,
    /// What its products are computed in. The weights are f32.
    dtype: DType,
}
module!(ResNet { stem, blocks, head } skip { dtype });

struct Residual {
    first: Normed,
    second: Normed,
    shortcut: Option<Normed>,
}
module!(Residual { first, second, shortcut });

struct Normed {
    conv: Conv2d,
    norm: BatchNorm,
}
module!(Normed { conv, norm });

impl ResNet {
    fn logits(&self, images: &Tensor) -> Tensor {
        let mut x = self.stem.forward(images).relu().max_pool2d(Pool::new(3).stride(2).padding(1));
        for Residual { first, second, shortcut } in &self.blocks {
            let residual = second.forward(&first.forward(&x).relu());
            x = (residual + shortcut.iter().fold(x, |x, shortcut| shortcut.forward(&x))).relu();
        }
        self.head.forward(&x.mean([2, 3]))
    }
}

impl Normed {
    fn new(inputs: usize, outputs: usize, size: usize, stride: usize) -> Self {
        let options = ConvOptions::new().stride(stride).padding(size / 2);
        Self {
            conv: Conv2d::new(inputs, outputs, size, options, &Rng::new(0)).without_bias(),
            norm: BatchNorm::new(outputs),
        }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        self.norm.forward(&self.conv.forward(x), Mode::Train(&Rng::new(0)))
    }
}

pub fn resnet(data: &Data, dtype: DType) -> Workload {
    let widths = [64, 64, 64, 128, 128, 256, 256, 512, 512].map(|width| data.scaled(width));
    let block = |(&inputs, &outputs)| Residual {
        first: Normed::new(inputs, outputs, 3, outputs / inputs),
        second: Normed::new(outputs, outputs, 3, 1),
        shortcut: (inputs != outputs).then(|| Normed::new(inputs, outputs, 1, 2)),
    };
    let blocks = widths.iter().zip(&widths[1..]).map(block).collect();
    let net = ResNet {
        stem: Normed::new(3, widths[0], 7, 2),
        blocks,
        head: Linear::new(widths[8], 1000, &Rng::new(0)),
        dtype,
    };
    for (name, variable) in net.named_variables().into_iter().filter(|(_, variable)| variable.is_trainable()) {
        variable.assign(data.weight(f64::from(name.ends_with("norm.weight")), variable.shape()).read());
    }
    let (batch, side) = (data.scaled(16), data.scaled(224));
    let channels_last = data.noise(&[batch, 3, side, side]).permute([0, 2, 3, 1]).contiguous().permute([0, 3, 1, 2]);
    training(AdamW::new(&net, 1e-4), net, vec![channels_last, data.labels(1000, &[batch])], |net, inputs| {
        let loss = || net.logits(&inputs[0]).cross_entropy(&inputs[1]);
        Ok(if net.dtype == DType::F32 { loss() } else { autocast(net.dtype, loss) })
    })
}
