//! SmolLM2-135M with random weights, as `peers/time_models.py` defines it. `--scale` changes every size.

use std::hint::black_box;

use gradtape::nn::{KeyCache, Rotary};
use gradtape::optim::AdamW;
use gradtape::prelude::*;

use super::data::Data;
use super::models::{Workload, inferring, training};

const HEADS: usize = 9;
const KEY_HEADS: usize = 3;

/// The weights are frozen, so they are plain tensors.
struct Llama {
    blocks: Vec<Block>,
    table: Tensor,
    gain: Tensor,
    head: usize,
}
module!(Llama { blocks } skip { table, gain, head });

struct Block {
    /// Query, key, value, output, gate, up and down.
    weights: [Tensor; 7],
    /// Two f32 factors for the queries and two for the values, or none.
    lora: Vec<[Variable; 2]>,
}
module!(Block { lora } skip { weights });

impl Llama {
    fn new(data: &Data, dtype: DType) -> Self {
        let (head, hidden) = (data.scaled(64), data.scaled(1536));
        let (width, keys) = (HEADS * head, KEY_HEADS * head);
        let weight = |shape: [usize; 2]| (data.noise(&shape) * 0.02).cast(dtype);
        let square = [width, width];
        let shapes = [square, [keys, width], [keys, width], square, [hidden, width], [hidden, width], [width, hidden]];
        let blocks = (0..data.scaled(30)).map(|_| Block { weights: shapes.map(weight), lora: Vec::new() }).collect();
        Self { blocks, table: weight([data.scaled(49152), width]), gain: Tensor::ones([width], dtype), head }
    }

    /// `caches` has one for each block.
    fn logits(&self, tokens: &Tensor, caches: Vec<KeyCache>) -> Tensor {
        let (time, start) = (tokens.shape()[1], caches[0].len());
        let rotary = Rotary::new(&Tensor::arange(start, start + time, 1, DType::I64), self.head, 1e5);
        let norm = |x: &Tensor| x.rms_norm(&self.gain, 1e-5);
        let mut x = self.table.take(tokens, 0);
        for (Block { weights: [query, key, value, out, gate, up, down], lora }, mut cache) in
            self.blocks.iter().zip(caches)
        {
            let h = norm(&x);
            let [query, key, value] = [(query, lora.first()), (key, None), (value, lora.last())]
                .map(|(weight, lora)| project(&h, weight, lora).reshape((1, time, -1, self.head)).transpose(1, 2));
            let mixed = cache.attend(&rotary.apply(&query), &rotary.apply(&key), &value, AttentionOptions::new());
            x += mixed.transpose(1, 2).flatten(2..).linear(out, None);
            let h = norm(&x);
            x += (h.linear(gate, None).silu() * h.linear(up, None)).linear(down, None);
        }
        norm(&x).linear(&self.table, None)
    }
}

fn project(x: &Tensor, weight: &Tensor, lora: Option<&[Variable; 2]>) -> Tensor {
    let adapt =
        |y, [down, up]: &[Variable; 2]| y + x.cast(DType::F32).linear(down, None).linear(up, None).cast(x.dtype());
    lora.into_iter().fold(x.linear(weight, None), adapt)
}

pub fn decode(data: &Data, dtype: DType) -> Workload {
    let model = Llama::new(data, dtype);
    let token = data.labels(model.table.shape()[0], &[1, 1]);
    let (positions, start) = (data.scaled(256), data.scaled(128));
    let remembered = data.noise(&[model.blocks.len(), 2, 1, KEY_HEADS, positions, model.head]).cast(dtype);
    let fill = |block: &Tensor| {
        let (mut cache, keys, values) = (KeyCache::new(), block.at(0), block.at(1));
        let [keys, values] = [keys, values].map(|it| it.narrow(2, 0, start));
        cache.attend(&keys, &keys, &values, AttentionOptions::new());
        cache
    };
    let caches: Vec<_> = remembered.unstack(0).iter().map(fill).collect();
    inferring(vec![token], move |inputs| {
        let logits = model.logits(&inputs[0], caches.clone());
        black_box(logits.argmax(-1));
        logits
    })
}

pub fn lora(data: &Data, dtype: DType) -> Workload {
    const RANK: usize = 8;
    let mut model = Llama::new(data, dtype);
    for Block { weights: [query, _, value, ..], lora } in &mut model.blocks {
        for [outputs, inputs] in [query.dims(), value.dims()] {
            lora.push(
                [data.noise(&[RANK, inputs]) * 0.02, Tensor::zeros([outputs, RANK], DType::F32)].map(Variable::new),
            );
        }
    }
    let text = data.labels(model.table.shape()[0], &[1, data.scaled(256) + 1]);
    training(AdamW::new(&model, 1e-4), model, vec![text], |model, inputs| {
        let logits = model.logits(&inputs[0].at((.., ..-1)), vec![KeyCache::new(); model.blocks.len()]);
        Ok(logits.at(0).cast(DType::F32).cross_entropy(inputs[0].at((0, 1..))))
    })
}
