//! Going back to a shorter length, so that nothing depends on the tokens that are taken back.

use super::group::{Group, Held};
use super::{Edits, Ledger, PoolError, Progress, Refill, SequenceId, State};
use crate::{Codec, Format};

/// What a sequence is after it has gone back, from the best case to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Return {
    /// A cold run.
    Exact,
    /// Its exact window has been overwritten, and is made again from its codes.
    FromCodes,
    /// What it keeps has been coded by statistics of what it gives up.
    Dependent,
}

impl Return {
    /// To `length`, where the exact tokens are those that a sequence of `intact` tokens reads, and later ones.
    fn of(format: &Format, intact: usize, length: usize) -> Self {
        let lost = format.lost_positions(intact, length);
        let page_start = |position: usize| {
            (position - position % format.page_tokens()).max(format.sink_tokens())
        };
        let has_outliers =
            [format.keys(), format.values()].iter().any(|codec| matches!(codec, Codec::Outlier(_)));
        // With a short window, the next page's samples start before it.
        let next = format.header_samples(lost.start.next_multiple_of(format.page_tokens()));
        if has_outliers && next.start < lost.start.min(format.coded_positions(intact).end) {
            return Self::Dependent;
        } else if lost.is_empty() {
            return Self::Exact;
        }
        let start = page_start(lost.end - 1);
        let read_until = match format.keys() {
            Codec::Kivi(_) => (start + 1).next_multiple_of(format.page_tokens()),
            _ if has_outliers || format.has_key_offsets() => format.header_samples(start).end,
            _ => start,
        };
        if read_until <= length { Self::FromCodes } else { Self::Dependent }
    }
}

/// Whether a sequence that goes back to `length` is just what a cold run makes, if it still has the exact window of
/// `intact` tokens.
pub fn returns_exactly(format: &Format, intact: usize, length: usize) -> bool {
    length == 0 || Return::of(format, intact, length) == Return::Exact
}

impl Ledger {
    /// Whether taking back so many tokens would make the exact window from its codes.
    pub fn is_deep(&self, id: SequenceId, tokens: usize) -> Result<bool, PoolError> {
        let now = self.progress(id)?;
        Ok(self.return_to(now.intact(), now.length.saturating_sub(tokens)) != Return::Exact)
    }

    /// Takes back the last `tokens` of a sequence. If that [is deep](Self::is_deep), it needs the `anchors`
    /// at which the sequence's balances were taken.
    pub fn roll_back(
        &mut self,
        id: SequenceId,
        tokens: usize,
        anchors: &[usize],
    ) -> Result<Edits, PoolError> {
        let state = self.state(id)?;
        let (now, most) = (state.progress, state.progress.length - self.shortest(state));
        let is_allowed = |&tokens: &usize| {
            let length = now.length - tokens;
            let is_sampled =
                |&anchor: &usize| (anchor + 1..anchor + Format::OFFSET_TOKENS).contains(&length);
            match self.return_to(now.intact(), length) {
                Return::Exact => true,
                Return::FromCodes => !anchors.iter().any(is_sampled),
                Return::Dependent => false,
            }
        };
        match (tokens..=most).find(is_allowed) {
            Some(allowed) if allowed == tokens => {}
            Some(allowed) => return Err(PoolError::Dependent { given: tokens, allowed }),
            None => {
                let most = (0..=most).rfind(is_allowed).unwrap_or(0);
                return Err(PoolError::RollBack { given: tokens, most });
            }
        }

        let length = now.length - tokens;
        let refills = self.refills(state, length);
        let is_exact = now.is_exact && refills.is_empty();
        let progress = Progress { length, spare: now.spare.saturating_sub(tokens), is_exact };
        self.set_progress(id, if length == 0 { Progress::START } else { progress });
        self.state_mut(id).checkpoint.take_if(|_| tokens > 0);
        Ok(Edits { refills, ..Edits::default() })
    }

    /// The worst of the layers' cases.
    pub(super) fn return_to(&self, intact: usize, length: usize) -> Return {
        let cases = self.formats.iter().map(|format| Return::of(format, intact, length));
        cases.max().filter(|_| length > 0).unwrap_or(Return::Exact)
    }

    /// The length that a sequence can go back to. Sliding windows have freed what a shorter one reads.
    pub(super) fn shortest(&self, state: &State) -> usize {
        let of_group = |(group, held): (&Group, &Held)| group.shortest(held);
        self.groups.iter().zip(&state.held).map(of_group).max().unwrap_or(0)
    }

    /// The exact tokens that `length` needs, and that have been overwritten.
    fn refills(&self, state: &State, length: usize) -> Vec<Refill> {
        let now = state.progress;
        let refill = |(index, (group, held)): (usize, (&Group, &Held))| {
            let positions = group.format().lost_positions(now.intact(), length);
            let sequence = || group.in_step(held, state.slot, now.length, 0..positions.len());
            (!positions.is_empty()).then(|| Refill {
                group: index,
                sequence: sequence(),
                positions: positions.clone(),
            })
        };
        self.groups.iter().zip(&state.held).enumerate().filter_map(refill).collect()
    }
}
