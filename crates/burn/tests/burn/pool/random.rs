//! Seeded runs of every operation, against a plain list of each sequence's tokens.

use super::support::*;
use crate::Devices;
use crate::support::*;
use burn::tensor::Device;
use burn_turboquant::{Error, PoolError, SequenceId, Session};
use std::collections::BTreeMap;
use tempfile::TempDir;
use turboquant_core::SplitMix64;
use turboquant_testkit::{Outcome, register};
use turboquant_verify::compare_vectors;

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere: random_operations_agree_with_a_plain_model);
}

#[derive(Clone, Default)]
struct Plain {
    tokens: Vec<u32>,
    /// The most tokens that it has had.
    longest: usize,
    /// Whether it has been through anything that the pool does not promise to be exact.
    may_differ: bool,
}

struct Run {
    served: Served,
    random: SplitMix64,
    live: BTreeMap<SequenceId, Plain>,
    remembered: Vec<(&'static str, Plain)>,
    folder: TempDir,
    /// How often each thing that the run is meant to reach has happened.
    seen: BTreeMap<&'static str, usize>,
}

impl Run {
    fn below(&mut self, bound: usize) -> usize {
        self.random.next_u64() as usize % bound
    }

    fn note(&mut self, event: &'static str) {
        *self.seen.entry(event).or_default() += 1;
    }

    fn operate(&mut self) -> Result<(), Error> {
        let mut all: Vec<SequenceId> = self.live.keys().copied().collect();
        self.random.shuffle(&mut all);
        let (choice, namespace) = (self.below(16), ["a", "b"][self.below(2)]);
        let Some(&id) = all.first().filter(|_| choice != 0) else {
            self.live.insert(self.served.pool.open()?, Plain::default());
            return Ok(());
        };
        let own = self.live[&id].clone();
        match choice {
            1..=5 => {
                let count = 1 + self.below(all.len());
                self.append(&all[..count])?;
            }
            6 => _ = self.live.insert(self.served.pool.fork(id)?, own),
            7 | 8 => {
                let back = self.below([17, 90][choice - 7]).min(own.tokens.len());
                self.served.pool.roll_back(id, back)?;
                self.live.insert(id, own.cut_to(own.tokens.len() - back));
            }
            9 => {
                let sources: Vec<usize> = (0..all.len()).map(|_| self.below(all.len())).collect();
                self.served.pool.reorder(&all, &sources)?;
                self.live = all
                    .iter()
                    .zip(sources)
                    .map(|(&id, source)| (id, self.live[&all[source]].clone()))
                    .collect();
            }
            10 => {
                self.served.pool.close(id)?;
                self.live.remove(&id);
            }
            11 => {
                self.served.pool.remember(id, namespace, &own.tokens)?;
                self.remembered.push((namespace, own));
            }
            12 | 13 => {
                self.served.pool.retire(id, namespace, &own.tokens)?;
                self.live.remove(&id);
                self.remembered.push((namespace, own));
            }
            14 => self.resume(namespace)?,
            _ => {
                let path = self.folder.path().join("session");
                self.served.pool.export(id)?.save(&path)?;
                self.live.insert(self.served.pool.import(&Session::load(path)?)?, own);
            }
        }
        Ok(())
    }

    fn append(&mut self, sequences: &[SequenceId]) -> Result<(), Error> {
        let mut new = || {
            let most = [1, 1, 16, 120][self.below(4)];
            ids(self.below(1 << 20) as u32, 1 + self.below(most))
        };
        let new: Vec<Vec<u32>> = sequences.iter().map(|_| new()).collect();
        let (parts, prefixes) = (
            sequences.iter().copied().zip(new.iter().map(Vec::as_slice)).collect::<Vec<_>>(),
            self.served.pool.usage().prefixes,
        );
        let output = self.served.step(&parts)?.remove(0);
        if self.served.pool.usage().prefixes < prefixes {
            self.note("eviction");
        }
        let mut first = 0;
        for (id, new) in parts {
            let own = self.live.get_mut(&id).unwrap();
            own.tokens.extend(new);
            own.longest = own.longest.max(own.tokens.len());
            if self.served.pool.is_exact(id)? {
                let (cold, expected) = self.served.cold(0, &own.tokens, new.len());
                assert_close(
                    batched(output.clone().narrow(0, first, new.len())),
                    expected,
                    tolerance(&cold),
                );
            }
            first += new.len();
        }
        Ok(())
    }

    fn resume(&mut self, namespace: &str) -> Result<(), Error> {
        let back = self.below(3);
        let mut prompt = self
            .remembered
            .iter()
            .rev()
            .nth(back)
            .map_or(Vec::new(), |(_, plain)| plain.tokens.clone());
        prompt.truncate(prompt.len().saturating_sub([0, 0, 40][self.below(3)]));
        prompt.extend(ids(self.below(1 << 20) as u32, 1));
        let resumed = self.served.pool.resume(namespace, &prompt)?;
        let (sequence, known) = (resumed.sequence, &prompt[..resumed.tokens]);
        if resumed.tokens > 0 {
            assert!(
                self.remembered
                    .iter()
                    .any(|(own, plain)| *own == namespace && plain.tokens.starts_with(known))
            );
            self.note("hit");
        }
        if let Err(error) = self.served.step(&[(sequence, &prompt[known.len()..])]) {
            // The refusal has changed nothing, but the hit may have evicted a prefix.
            assert!(matches!(error, Error::Pool(PoolError::Full { .. })), "{error}");
            return self.served.pool.close(sequence);
        }
        // How far it can go back depends on which entry it came from.
        let longest = prompt.len() + 16;
        self.live.insert(sequence, Plain { longest, tokens: prompt, may_differ: false });
        Ok(())
    }

    fn check(&mut self) {
        let Some((&id, own)) =
            self.live.iter().nth(self.random.next_u64() as usize % self.live.len().max(1))
        else {
            return;
        };
        let is_exact = self.served.pool.is_exact(id).unwrap();
        assert!(self.served.pool.len(id) == Ok(own.tokens.len()) && (is_exact || own.may_differ));
        if is_exact && !own.tokens.is_empty() {
            self.served.assert_holds(id, &own.tokens);
        } else if !is_exact {
            for layer in 0..self.served.layers.len() {
                let cold = contents(&self.served.cold(layer, &own.tokens, 1).0);
                for (given, expected) in self.served.contents(id, layer).iter().zip(cold) {
                    // Two codings of the same vectors differ by 13%, and unrelated vectors by 141%.
                    compare_vectors(given.data(), expected.data(), 0.2).unwrap();
                }
            }
            self.note("inexact");
        }
    }
}

impl Plain {
    fn cut_to(&self, length: usize) -> Self {
        let may_differ = self.may_differ || length + 16 < self.longest;
        Self { tokens: self.tokens[..length].to_vec(), may_differ, ..*self }
    }
}

fn random_operations_agree_with_a_plain_model(device: &Device) -> Outcome {
    let small_pages = config().with_format("k4v4+page=32".parse()?);
    let runs = [vec![small_pages.clone().with_sliding_window(100), config()], vec![small_pages; 2]];
    let (runs, operations) =
        if *device == Device::flex() { (&runs[..], 2500) } else { (&runs[..1], 400) };
    for (seed, layers) in runs.iter().enumerate() {
        let served = Served::new(layers.clone(), 1024, 7, device);
        let empty = served.pool.usage();
        let (live, remembered, seen) = Default::default();
        let mut run = Run {
            served,
            random: SplitMix64::new(seed as u64),
            live,
            remembered,
            folder: TempDir::new()?,
            seen,
        };
        for _ in 0..operations {
            let before = run.served.pool.usage();
            match run.operate() {
                Err(Error::Pool(
                    PoolError::Full { .. }
                    | PoolError::Sequences { .. }
                    | PoolError::RollBack { .. }
                    | PoolError::Dependent { .. },
                )) => {
                    assert_eq!(run.served.pool.usage(), before);
                    run.note("refusal");
                }
                other => other?,
            }
            run.check();
        }
        assert!(run.seen.keys().eq(&["eviction", "hit", "inexact", "refusal"]), "{:?}", run.seen);
        run.live.keys().try_for_each(|&id| run.served.pool.close(id))?;
        ["a", "b"].into_iter().for_each(|namespace| run.served.pool.forget(namespace));
        assert_eq!(run.served.pool.usage(), empty);
    }
    Ok(())
}
