//! Llama, with Hugging Face's names for its fields, so that its weights load as they are.

use std::error::Error;
use std::path::Path;

use gradtape::io::{LoadOptions, TensorFile, fs};
use gradtape::nn::{Embedding, KeyCache, Linear, RmsNorm, Rotary};
use gradtape::prelude::*;
use gradtape::without_values;
use serde_json::Value;

pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
    /// `None` if it is tied to the embedding.
    lm_head: Option<Linear>,
    head_size: usize,
    rotary_base: f64,
}

struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_lora: Option<Adapter>,
    v_lora: Option<Adapter>,
}

struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

/// A change of low rank to a linear layer. It is f32 whatever the model is, so that small steps are not lost.
struct Adapter {
    down: Linear,
    up: Linear,
}

module!(Llama { embed_tokens, layers, norm, lm_head } skip { head_size, rotary_base });
module!(Block { input_layernorm, self_attn, post_attention_layernorm, mlp });
module!(Attention { q_proj, k_proj, v_proj, o_proj, q_lora, v_lora });
module!(Mlp { gate_proj, up_proj, down_proj });
module!(Adapter { down, up });

impl Llama {
    /// Reads `config.json` and `model.safetensors`. The weights are frozen.
    pub fn load(folder: &Path, dtype: DType) -> Result<Self, Box<dyn Error>> {
        let config: Value = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
        let model = without_values(|| Self::from_config(&config))?.into_dtype(dtype);
        let options = LoadOptions::new().rename(|name| Some(name.trim_start_matches("model.").to_owned())).cast(true);
        TensorFile::open(folder.join("model.safetensors"))?.load_into(&model, &options)?;
        model.freeze("*")?;
        Ok(model)
    }

    fn from_config(config: &Value) -> Result<Self, String> {
        // Version 5 of transformers moved the rotation's settings into an object of their own.
        let rotary = config.get("rope_parameters").unwrap_or(config);
        let is_scaled = !config["rope_scaling"].is_null() || rotary.get("rope_type").is_some_and(|it| it != "default");
        if config["model_type"] != "llama" || config["hidden_act"] != "silu" || is_scaled {
            return Err("config.json is not that of a Llama with SiLU and unscaled positions".into());
        }
        let missing = |key: &str| format!("config.json has no {key}");
        let size = |key| config[key].as_u64().filter(|&size| size > 0).map(|size| size as usize).ok_or(missing(key));
        let (width, hidden, vocabulary) = (size("hidden_size")?, size("intermediate_size")?, size("vocab_size")?);
        let heads = size("num_attention_heads")?;
        let head_size = size("head_dim").unwrap_or(width / heads);
        let (queries, keys) = (heads * head_size, size("num_key_value_heads").unwrap_or(heads) * head_size);
        let (eps, rng) = (config["rms_norm_eps"].as_f64().ok_or(missing("rms_norm_eps"))?, &Rng::new(0));
        let (norm, linear) = (|| RmsNorm::new(width).eps(eps), |from, to| Linear::new(from, to, rng).without_bias());
        let block = |_| Block {
            input_layernorm: norm(),
            self_attn: Attention {
                q_proj: linear(width, queries),
                k_proj: linear(width, keys),
                v_proj: linear(width, keys),
                o_proj: linear(queries, width),
                q_lora: None,
                v_lora: None,
            },
            post_attention_layernorm: norm(),
            mlp: Mlp {
                gate_proj: linear(width, hidden),
                up_proj: linear(width, hidden),
                down_proj: linear(hidden, width),
            },
        };
        Ok(Self {
            embed_tokens: Embedding::new(vocabulary, width, rng),
            layers: (0..size("num_hidden_layers")?).map(block).collect(),
            norm: norm(),
            lm_head: (config["tie_word_embeddings"] != true).then(|| linear(width, vocabulary)),
            head_size,
            rotary_base: rotary["rope_theta"].as_f64().ok_or(missing("rope_theta"))?,
        })
    }

    /// Gives the queries and values of each block an adapter, which changes nothing until it is trained.
    pub fn adapt(&mut self, rank: usize, rng: &Rng) {
        let beside = |layer: &Linear| {
            let [outputs, inputs] = layer.weight.read().dims();
            let up = Linear { weight: Variable::new(Tensor::zeros([outputs, rank], DType::F32)), bias: None };
            Some(Adapter { down: Linear::new(inputs, rank, rng).without_bias(), up })
        };
        for Block { self_attn: attention, .. } in &mut self.layers {
            (attention.q_lora, attention.v_lora) = (beside(&attention.q_proj), beside(&attention.v_proj));
        }
    }

    pub fn empty_caches(&self) -> Vec<KeyCache> {
        vec![KeyCache::new(); self.layers.len()]
    }

    /// From `[batch, time]` tokens, which follow those in `caches`, to what each one's successor is predicted from.
    pub fn features(&self, tokens: &Tensor, caches: &mut [KeyCache]) -> Tensor {
        let positions = Tensor::arange(0, tokens.shape()[1], 1, DType::I64) + caches[0].len();
        let rotary = Rotary::new(&positions, self.head_size, self.rotary_base);
        let mut x = self.embed_tokens.forward(tokens);
        for (block, cache) in self.layers.iter().zip(caches) {
            x += block.self_attn.forward(&block.input_layernorm.forward(&x), self.head_size, &rotary, cache);
            x += block.mlp.forward(&block.post_attention_layernorm.forward(&x));
        }
        self.norm.forward(&x)
    }

    pub fn logits(&self, features: &Tensor) -> Tensor {
        features.linear(self.lm_head.as_ref().map_or(&self.embed_tokens.weight, |head| &head.weight), None)
    }
}

impl Attention {
    fn forward(&self, x: &Tensor, head_size: usize, rotary: &Rotary, cache: &mut KeyCache) -> Tensor {
        let [batch, time, _] = x.dims();
        let by_head = |layer: &Linear, adapter: &Option<Adapter>| {
            let projected = adapter.iter().fold(layer.forward(x), |y, adapter| y + adapter.forward(x));
            projected.reshape((batch, time, -1, head_size)).transpose(1, 2)
        };
        let query = rotary.apply(&by_head(&self.q_proj, &self.q_lora));
        let key = rotary.apply(&by_head(&self.k_proj, &None));
        let mixed = cache.attend(&query, &key, &by_head(&self.v_proj, &self.v_lora), AttentionOptions::new());
        self.o_proj.forward(&mixed.transpose(1, 2).flatten(2..))
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.down_proj.forward(&(self.gate_proj.forward(x).silu() * self.up_proj.forward(x)))
    }
}

impl Adapter {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.up.forward(&self.down.forward(&x.cast(DType::F32))).cast(x.dtype())
    }
}
