/// Why an engine refused a call. Nothing has run when one is returned.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum Error {
    /// `device` is absent, or cannot run the call.
    #[error("{device}: {reason}")]
    Unsupported { device: String, reason: String },
    /// `what` has `needed` bytes, and a buffer at most `available`.
    #[error(
        "{what} would take {needed} bytes, and the largest buffer on this device is {available}"
    )]
    TooLarge { what: &'static str, needed: u64, available: u64 },
    /// The pool's ledger refused.
    #[error(transparent)]
    Pool(#[from] turboquant_core::PoolError),
}
