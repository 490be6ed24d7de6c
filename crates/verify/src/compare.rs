//! Comparisons that NaN cannot pass.

use super::oracle_codec::dot;
use std::fmt;

/// The relative error that a result may have against the oracle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tolerance {
    /// f32 throughout: 1e-4.
    Single,
    /// Some operand, or the result, is rounded to 16 bits: 1e-2.
    Half,
}

impl Tolerance {
    /// The bound itself.
    pub const fn bound(self) -> f64 {
        match self {
            Self::Single => 1e-4,
            Self::Half => 1e-2,
        }
    }
}

/// What differed, and by how much.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Mismatch(pub(super) String);

impl fmt::Debug for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Mismatch {
    /// Says where it was found.
    #[must_use]
    pub fn at(self, place: impl fmt::Display) -> Self {
        Self(format!("{place}: {}", self.0))
    }
}

/// `‖given − expected‖ / ‖expected‖`: zero if both are zero, and NaN if either has one.
///
/// # Panics
/// If the lengths differ.
pub fn relative_error<G: Copy + Into<f64>, X: Copy + Into<f64>>(
    given: &[G],
    expected: &[X],
) -> f64 {
    assert_eq!(given.len(), expected.len(), "lengths of the vectors compared");
    let pairs =
        given.iter().zip(expected).map(|(&given, &expected)| (given.into(), expected.into()));
    let (error, size) = pairs.fold((0.0, 0.0), |(error, size): (f64, f64), (given, expected)| {
        (error + (given - expected).powi(2), size + expected * expected)
    });
    if error == 0.0 { 0.0 } else { (error / size).sqrt() }
}

/// The relative error, if it is under `bound`.
///
/// # Errors
/// Otherwise, with the worst element and both of its values.
pub fn compare_vectors<G: Copy + Into<f64>, X: Copy + Into<f64>>(
    given: &[G],
    expected: &[X],
    bound: f64,
) -> Result<f64, Mismatch> {
    let error = relative_error(given, expected);
    if error < bound {
        return Ok(error);
    }
    let gap = |&index: &usize| (given[index].into() - expected[index].into()).abs();
    let worst = (0..given.len()).max_by(|a, b| gap(a).total_cmp(&gap(b))).unwrap_or(0);
    Err(Mismatch(format!(
        "relative error {error:.3e} is not under {bound:.1e}; element {worst} is {}, expected {}",
        given[worst].into(),
        expected[worst].into()
    )))
}

/// For vectors that are alike only roughly, as a token and its code are. Zeros have no direction, so anything finite passes for them.
///
/// # Errors
/// If the cosine between them is under `least`.
pub fn compare_directions(given: &[f64], expected: &[f32], least: f64) -> Result<(), Mismatch> {
    let expected: Vec<f64> = expected.iter().copied().map(f64::from).collect();
    let (product, size) = (dot(given, &expected), dot(&expected, &expected));
    let cosine = product / (dot(given, given) * size).sqrt().max(f64::MIN_POSITIVE);
    if cosine >= least || (size == 0.0 && product == 0.0) {
        return Ok(());
    }
    Err(Mismatch(format!("the cosine to what was given is {cosine:.2}, not {least} or more")))
}
