//! What to tune, and for how long.

use crate::search::Search;
use std::path::PathBuf;
use std::time::Duration;
use turboquant_core::Format;
use turboquant_kernels::Capabilities;
use turboquant_runtime::plans::{Call, Heads, InvalidInput, Key};
use turboquant_runtime::require;

const MAX_KEYS: usize = 4096;

/// The settings of a [`Tuner`](crate::Tuner). A list that is empty stands for the usual sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// The kinds of call.
    pub calls: Vec<Call>,
    /// Sequences in a batch.
    pub batches: Vec<usize>,
    /// Tokens in each.
    pub contexts: Vec<usize>,
    /// Queries in a call. Up to 16 make a decode, and more a prefill.
    pub queries: Vec<usize>,
    /// The time for all of it: 100 seconds by default. A kernel that is being compiled, and the last
    /// timing, are finished even so.
    pub budget: Duration,
    /// The profile to add to, in place of the user's own.
    pub out: Option<PathBuf>,
    /// Whether keys that the profile already has are tuned again.
    pub force: bool,
    /// How much of the space to try.
    pub search: Search,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            calls: Vec::new(),
            batches: Vec::new(),
            contexts: Vec::new(),
            queries: Vec::new(),
            budget: Duration::from_secs(100),
            out: None,
            force: false,
            search: Search::Guided,
        }
    }
}

struct Sizes {
    batches: &'static [usize],
    contexts: &'static [usize],
    queries: &'static [usize],
}

impl Sizes {
    fn usual(call: Call, is_software: bool) -> Self {
        let sizes = |batches, contexts, queries| Self { batches, contexts, queries };
        match call {
            Call::Prefill if is_software => sizes(&[1], &[128], &[32]),
            _ if is_software => sizes(&[1], &[512], &[1]),
            Call::Store => sizes(&[1], &[16384, 1024], &[1]),
            Call::Prefill => sizes(&[1], &[8192, 128], &[512]),
            _ => sizes(&[32, 8, 1], &[8192, 1024, 32768], &[1]),
        }
    }
}

impl Tuning {
    /// The keys of a model with these heads, in the order that they are tuned.
    ///
    /// # Errors
    /// If a size makes no call, or the lists make none or far too many.
    #[doc(hidden)]
    pub fn keys(
        &self,
        format: Format,
        heads: Heads,
        device: &Capabilities,
    ) -> Result<Vec<Key>, InvalidInput> {
        if let Some((old, _)) = format.ageing() {
            return Ok([
                self.keys(old, heads, device)?,
                self.keys(format.recent(), heads, device)?,
            ]
            .concat());
        }
        heads.layout(format)?;
        for (name, sizes) in
            [("batch", &self.batches), ("context", &self.contexts), ("query count", &self.queries)]
        {
            require!(!sizes.contains(&0), "expected a {name} of at least 1, got 0");
        }
        let mut keys = Vec::new();
        for call in [Call::Store, Call::Decode, Call::Prefill] {
            if !self.calls.is_empty() && !self.calls.contains(&call) {
                continue;
            }
            for key in self.keys_of(call, format, heads, Sizes::usual(call, device.is_software)) {
                key.check()?;
                require!(keys.len() < MAX_KEYS, "expected sizes that make at most {MAX_KEYS} keys");
                if !keys.contains(&key) {
                    keys.push(key);
                }
            }
        }
        require!(
            !keys.is_empty(),
            "there is nothing to tune: a decode has up to 16 queries, and a prefill more"
        );
        Ok(keys)
    }

    fn keys_of(
        &self,
        call: Call,
        format: Format,
        heads: Heads,
        usual: Sizes,
    ) -> impl Iterator<Item = Key> {
        fn or<'a>(given: &'a [usize], usual: &'a [usize]) -> impl Iterator<Item = usize> {
            if given.is_empty() { usual } else { given }.iter().copied()
        }
        let sizes = or(&self.batches, usual.batches).flat_map(move |batch| {
            or(&self.contexts, usual.contexts).map(move |context| (batch, context))
        });
        let keys = sizes.flat_map(move |(batch, context)| {
            or(&self.queries, usual.queries).map(move |queries| match call {
                Call::Store => Key::store(format, heads, batch, context),
                _ => Key::attention(format, heads, batch, context, queries),
            })
        });
        keys.filter(move |key| key.call == call)
    }
}
