//! Trees of drafts: a step that attends and stores nothing, and then keeping one path of each.

use super::{KvPool, Step};
use crate::fixed::Fixed;
use crate::{Error, SequenceId};
use burn::tensor::{Int, Tensor};
use turboquant_core::{Format, Mask};

/// The queries, keys and values that a step of drafts gave each layer that has a cache of its own.
#[derive(Clone, Default)]
pub(super) struct Drafted(pub Vec<(usize, [Tensor<3>; 3])>);

/// Nothing reads them after the next step has begun, so a graph's own buffers serve with no copy.
impl Fixed for Drafted {
    fn duplicate(&self) -> Self {
        self.clone()
    }

    fn check_like(&self, _: &Self) -> Result<(), Error> {
        Ok(())
    }

    fn overwrite(self, source: &Self) -> Self {
        source.clone()
    }
}

/// Those of the latest step, for as long as their sequences are as it left them.
#[derive(Clone)]
pub(super) struct Drafts {
    /// Each sequence, its number of drafts, and its tree, in the order of the rows.
    pub trees: Vec<((SequenceId, usize), Mask)>,
    pub inputs: Drafted,
}

impl KvPool {
    /// Plans a step in which each of these sequences gets a tree of up to 64 drafts. A draft is given by the index of its
    /// parent, which comes before it, or by `None` if it follows the sequence's last token. It attends to the sequence and
    /// to its own ancestors, and its [position](Step::positions) is that of its depth.
    ///
    /// The step leaves the sequences as they are. [`keep`](Self::keep) then appends one path of each tree.
    ///
    /// ```
    /// use burn::tensor::{Device, Distribution, Tensor};
    /// use burn_turboquant::{KvPoolConfig, QuantizedKvConfig};
    ///
    /// let device = Device::flex();
    /// let mut pool = KvPoolConfig::of_tokens([QuantizedKvConfig::new(2, 64)], 4096).init(&device)?;
    /// let sequence = pool.open()?;
    ///
    /// // A token, two guesses at the next, and one more after the second guess.
    /// let mut step = pool.draft(&[(sequence, &[None, Some(0), Some(0), Some(2)])])?;
    /// assert_eq!(step.positions(), [0, 1, 1, 2]);
    /// let [q, k, v] = [(); 3].map(|()| Tensor::random([4, 2, 64], Distribution::Default, &device));
    /// let output = step.forward(0, q, k, v)?;
    /// step.finish()?;
    ///
    /// pool.keep(&[(sequence, 3)])?; // drafts 0, 2 and 3
    /// assert_eq!(pool.len(sequence)?, 3);
    /// # Ok::<(), burn_turboquant::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`step`](Self::step), or if a tree is too large or out of order.
    pub fn draft(&mut self, trees: &[(SequenceId, &[Option<usize>])]) -> Result<Step<'_>, Error> {
        let masks = trees.iter().map(|(_, parents)| Mask::tree(parents));
        let masks = masks.collect::<Result<Vec<_>, _>>()?;
        let added: Vec<_> =
            trees.iter().map(|&(sequence, parents)| (sequence, parents.len())).collect();
        let mut step = Step::begin(self, &added)?;
        masks.into_iter().enumerate().for_each(|(index, mask)| step.plan.set_mask(index, mask));
        Ok(step)
    }

    /// Appends to each of these sequences one of the latest step's [drafts](Self::draft), after its ancestors. The sequence is
    /// then just what a step of those tokens would have made it. All other drafts are dropped.
    ///
    /// # Errors
    /// If the latest step had no such draft, or a rollback or a reorder has come since, or the tokens do not fit.
    pub fn keep(&mut self, last_drafts: &[(SequenceId, usize)]) -> Result<(), Error> {
        let missing = |reason| Error::Drafts { reason };
        let Drafts { trees, inputs } = self
            .drafts
            .clone()
            .ok_or(missing("the pool's latest change was not a finished step of drafts"))?;
        let (mut added, mut rows) = (Vec::new(), Vec::new());
        for &(sequence, last) in last_drafts {
            let index = (trees.iter().position(|((own, _), _)| *own == sequence))
                .ok_or(missing("a sequence had none in that step"))?;
            let ((_, drafts), tree) = &trees[index];
            if last >= *drafts {
                return Err(missing("a sequence had fewer in that step"));
            }
            let first: usize = trees[..index].iter().map(|((_, drafts), _)| drafts).sum();
            let path = tree.path(last);
            added.push((sequence, path.len()));
            rows.extend(path.into_iter().map(|draft| (first + draft) as i32));
        }
        let (device, mut step) = (self.device.clone(), Step::begin(self, &added)?);
        let rows = Tensor::<1, Int>::from_data(&rows[..], &device);
        step.skip_readers();
        for (layer, tensors) in inputs.0 {
            let [queries, keys, values] = tensors.map(|tensor| tensor.select(0, rows.clone()));
            step.append_with(layer, Some(queries), keys, values)?;
        }
        step.finish()
    }

    /// Whether the next drafts of a sequence would be among the tokens that a page takes its statistics from. Only a tree's
    /// first branch then reads the very codes that appending it would.
    #[doc(hidden)]
    pub fn is_opening_a_page(&self, sequence: SequenceId) -> Result<bool, Error> {
        let length = self.len(sequence)?;
        let opens = |format: Format| {
            let start = (length - length % format.page_tokens()).max(format.sink_tokens());
            length < start + Format::OFFSET_TOKENS
        };
        Ok(self.caches.iter().any(|own| opens(own.layer.layout().format())))
    }
}
