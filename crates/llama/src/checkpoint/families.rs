//! The attention layers that a `config.json` describes, by the rules of its family.

use super::cache_shape::LayerShape;
use super::parse_json;
use crate::Error;
use serde::Deserialize;
use serde_with::rust::double_option;
use std::collections::HashMap;
use std::path::Path;
use std::sync::LazyLock;

const MAX_LAYERS: usize = 4096;

static FAMILIES: LazyLock<HashMap<String, Family>> =
    LazyLock::new(|| toml::from_str(include_str!("families.toml")).expect("a test reads it"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Family {
    sizes: [usize; 3],
    kv_heads: Option<usize>,
    head_dim: Option<usize>,
    /// The channels of its latent and of the RoPE part, if it has latent attention.
    latent: Option<[usize; 2]>,
    window: Option<usize>,
    /// Whether there is a window only under `use_sliding_window`.
    #[serde(default)]
    has_switch: bool,
    /// The last so many layers read the caches of earlier ones.
    #[serde(default)]
    shared_layers: usize,
    rule: Option<Rule>,
}

/// What each layer is, where `layer_types` does not say.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Rule {
    Sliding,
    /// All slide but the last of each so many.
    Pattern(usize),
    /// Those from `max_window_layers` on slide.
    Late,
    /// The even ones before that do.
    EarlyEven,
    SlidingWithoutRope,
    ChunkedWithRope,
    /// The rest are hybrids, whose other layers have no keys.
    Interval,
    Period,
    Indices,
    IndicesOrAll,
    Letters,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Kind {
    #[serde(rename = "full_attention", alias = "attention")]
    Full,
    /// A chunk takes as much memory as a window of its size.
    #[serde(rename = "sliding_attention", alias = "chunked_attention")]
    Sliding,
    #[serde(
        rename = "linear_attention",
        alias = "mamba",
        alias = "conv",
        alias = "mlp",
        alias = "moe"
    )]
    Keyless,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Heads {
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
}

/// A `null` differs from a field left out wherever there are two options.
#[derive(Default, Deserialize)]
pub(super) struct Fields {
    model_type: Option<String>,
    /// A multimodal model nests its language model's.
    #[serde(alias = "llm_config", alias = "language_config")]
    text_config: Option<Box<Fields>>,
    kv_lora_rank: Option<usize>,
    qk_rope_head_dim: Option<usize>,

    num_hidden_layers: Option<usize>,
    #[serde(alias = "num_layers")]
    n_layer: Option<usize>,
    hidden_size: Option<usize>,
    #[serde(alias = "n_embed")]
    n_embd: Option<usize>,
    num_attention_heads: Option<usize>,
    n_head: Option<usize>,
    #[serde(default, with = "double_option")]
    num_key_value_heads: Option<Option<usize>>,
    num_kv_heads: Option<usize>,
    multi_query: Option<bool>,
    new_decoder_architecture: Option<bool>,
    multi_query_attention: Option<bool>,
    multi_query_group_num: Option<usize>,
    head_dim: Option<usize>,
    kv_channels: Option<usize>,
    global_head_dim: Option<usize>,
    num_global_key_value_heads: Option<usize>,
    attention_k_eq_v: Option<bool>,
    per_layer_config: Option<HashMap<String, Heads>>,
    num_kv_shared_layers: Option<usize>,

    layer_types: Option<Vec<String>>,
    layers_block_type: Option<Vec<String>>,
    #[serde(default, with = "double_option")]
    sliding_window: Option<Option<usize>>,
    #[serde(default, with = "double_option")]
    attention_chunk_size: Option<Option<usize>>,
    use_sliding_window: Option<bool>,
    sliding_window_pattern: Option<serde_json::Value>,
    max_window_layers: Option<usize>,
    /// 1 for a layer that has RoPE, despite the name.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Option<usize>,
    full_attention_interval: Option<usize>,
    attn_layer_period: Option<usize>,
    attn_layer_offset: Option<usize>,
    #[serde(alias = "full_attn_idxs")]
    attn_layer_indices: Option<Vec<usize>>,
    hybrid_override_pattern: Option<String>,
}

pub(super) fn check_layers(layers: usize) -> Result<usize, String> {
    match layers {
        1..=MAX_LAYERS => Ok(layers),
        _ => Err(format!("expected `num_hidden_layers` from 1 to {MAX_LAYERS}, got {layers}")),
    }
}

impl Fields {
    pub fn parse(text: &str, path: &Path) -> Result<Self, Error> {
        let mut outer: Self = parse_json(text, path)?;
        let Some(inner) = outer.text_config.take() else { return Ok(outer) };
        let implied = outer.model_type.map(|name| format!("{name}_text"));
        Ok(Self { model_type: inner.model_type.or(implied), ..*inner })
    }

    pub fn has_rope(&self, layer: usize) -> bool {
        let listed = self.no_rope_layers.as_ref().and_then(|all| all.get(layer));
        let is_last = (layer + 1).is_multiple_of(self.no_rope_layer_interval.unwrap_or(4));
        listed.map_or(!is_last, |&flag| flag != 0)
    }

    /// Those that have a cache of their own.
    pub fn layers(&self, path: &Path) -> Result<Vec<LayerShape>, Error> {
        let name = self.model_type.as_deref().ok_or(Error::file(path, "it has no `model_type`"))?;
        let family = FAMILIES.get(name).ok_or_else(|| Error::Family { name: name.into() })?;
        let [_, hidden, heads] = family.sizes;
        let heads = self.n_head.or(self.num_attention_heads).unwrap_or(heads);
        let hidden = self.n_embd.or(self.hidden_size).unwrap_or(hidden);
        let mut usual = LayerShape {
            heads,
            kv_heads: self.kv_heads(name, family).unwrap_or(heads),
            head_dim: (self.head_dim.or(self.kv_channels).or(family.head_dim))
                .unwrap_or(hidden / heads.max(1)),
            latent_dim: None,
            window: None,
        };
        if let Some([latent, rope]) = family.latent {
            (usual.kv_heads, usual.head_dim) = (1, self.qk_rope_head_dim.unwrap_or(rope));
            usual.latent_dim = self.kv_lora_rank.or(Some(latent));
        } else if self.kv_lora_rank.is_some() {
            return Err(Error::Unsupported { what: format!("latent attention in `{name}`") });
        }
        let window = match family.rule {
            _ if family.has_switch && self.use_sliding_window != Some(true) => None,
            Some(Rule::ChunkedWithRope) => self.attention_chunk_size.unwrap_or(family.window),
            Some(_) => self.sliding_window.unwrap_or(family.window),
            None => None,
        };
        if window == Some(0) {
            return Err(Error::file(path, "expected a `sliding_window` above 0"));
        }

        let mut kinds = self.kinds(family).map_err(|reason| Error::file(path, reason))?;
        if name == "gemma4_text" {
            kinds.last_mut().into_iter().for_each(|last| *last = Kind::Full);
        }
        kinds.truncate(
            kinds.len().saturating_sub(self.num_kv_shared_layers.unwrap_or(family.shared_layers)),
        );
        let shape = |(layer, kind): (usize, Kind)| {
            let own = self.own_heads(name, layer, kind);
            (kind != Kind::Keyless).then(|| LayerShape {
                kv_heads: own.num_key_value_heads.unwrap_or(usual.kv_heads),
                head_dim: own.head_dim.unwrap_or(usual.head_dim),
                window: window.filter(|_| kind == Kind::Sliding),
                ..usual
            })
        };
        Ok(kinds.into_iter().enumerate().filter_map(shape).collect())
    }

    fn kv_heads(&self, name: &str, family: &Family) -> Option<usize> {
        match name {
            "falcon" if self.new_decoder_architecture == Some(true) => self.num_kv_heads,
            "falcon" | "gpt_bigcode" => (self.multi_query != Some(false)).then_some(1),
            "chatglm" => (self.multi_query_attention == Some(true))
                .then(|| self.multi_query_group_num.unwrap_or(1)),
            _ => self.num_key_value_heads.unwrap_or(family.kv_heads),
        }
    }

    /// Where a layer differs from the rest, as Gemma 4's full ones do.
    fn own_heads(&self, name: &str, layer: usize, kind: Kind) -> Heads {
        match &self.per_layer_config {
            Some(all) => (all.iter().find(|(number, _)| number.parse() == Ok(layer)))
                .map_or(Heads::default(), |(_, heads)| *heads),
            None if name == "gemma4_text" && kind == Kind::Full => Heads {
                num_key_value_heads: (self.num_global_key_value_heads)
                    .filter(|_| self.attention_k_eq_v == Some(true)),
                head_dim: self.global_head_dim.or(Some(512)),
            },
            None => Heads::default(),
        }
    }

    fn kinds(&self, family: &Family) -> Result<Vec<Kind>, String> {
        let listed = self.layer_types.as_ref().or(self.layers_block_type.as_ref());
        let letters = self.hybrid_override_pattern.as_deref().unwrap_or("ME*-");
        let layers = match family.rule {
            Some(Rule::Letters) => listed.map_or(letters.len(), Vec::len),
            _ => self.n_layer.or(self.num_hidden_layers).unwrap_or(family.sizes[0]),
        };
        check_layers(layers)?;
        let Some(rule) = family.rule else { return Ok(vec![Kind::Full; layers]) };
        let known = |name: &String| {
            Kind::deserialize(serde_json::json!(name))
                .map_err(|_| format!("it has a layer of the unknown type `{name}`"))
        };
        match listed {
            Some(all) if all.len() == layers => all.iter().map(known).collect(),
            Some(all) => Err(format!("it has {} `layer_types` for {layers} layers", all.len())),
            None => Ok((0..layers).map(|layer| self.kind(rule, layer, letters)).collect()),
        }
    }

    fn kind(&self, rule: Rule, layer: usize, letters: &str) -> Kind {
        let slides = |is_so| if is_so { Kind::Sliding } else { Kind::Full };
        let attends = |is_so| if is_so { Kind::Full } else { Kind::Keyless };
        let is_last_of = |count: usize| (layer + 1).is_multiple_of(count);
        let is_late = layer >= self.max_window_layers.unwrap_or(28);
        match rule {
            Rule::Sliding => slides(true),
            Rule::Pattern(usual) => {
                let given = self.sliding_window_pattern.as_ref().and_then(|count| count.as_u64());
                slides(!is_last_of(given.map_or(usual, |count| count as usize)))
            }
            Rule::Late => slides(is_late),
            Rule::EarlyEven => slides(!is_late && layer.is_multiple_of(2)),
            Rule::SlidingWithoutRope => {
                slides(self.use_sliding_window == Some(true) && !self.has_rope(layer))
            }
            Rule::ChunkedWithRope => slides(self.has_rope(layer)),
            Rule::Interval => attends(is_last_of(self.full_attention_interval.unwrap_or(4))),
            Rule::Period => attends(
                layer.checked_rem(self.attn_layer_period.unwrap_or(8))
                    == self.attn_layer_offset.or(Some(4)),
            ),
            Rule::Indices | Rule::IndicesOrAll => attends(match &self.attn_layer_indices {
                Some(all) => all.contains(&layer),
                None => rule == Rule::IndicesOrAll,
            }),
            Rule::Letters => attends(letters.as_bytes()[layer] == b'*'),
        }
    }
}
