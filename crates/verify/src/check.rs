//! All that a routine must pass on a device, for the tests and the self-test alike.

use crate::{Case, Failure, GpuSubject};
use turboquant_kernels::KernelError;

/// One check of one routine on one device.
#[derive(Clone)]
pub struct Check {
    subject: GpuSubject,
    case: Case,
    /// Whether the case only stands for what both tiers together need.
    is_of_tiers: bool,
}

impl GpuSubject {
    /// The cases that its routine is for, and both tiers of an ageing layer together.
    pub fn checks(&self) -> impl Iterator<Item = Check> + use<> {
        let (subject, old_tier) = (self.clone(), Case::named("tier/old").expect("it is a case"));
        let cases = Case::all().into_iter().map(|case| (case, false)).chain([(old_tier, true)]);
        cases
            .map(move |(case, is_of_tiers)| Check { subject: subject.clone(), case, is_of_tiers })
            .filter(|check| check.case.is_for(check.subject.routine))
    }
}

impl Check {
    /// Its name, without the routine's.
    pub fn name(&self) -> &str {
        if self.is_of_tiers { "tier/both" } else { self.case.name() }
    }

    /// The capability that the device or the routine lacks for it, if there is one.
    pub fn lacks(&self) -> Option<KernelError> {
        self.subject.lacks(&self.case.setup())
    }

    /// Runs it, and returns the largest relative error of any attention output.
    pub fn run(&self) -> Result<f64, Failure> {
        if self.is_of_tiers { self.subject.check_tiers() } else { self.case.run(&self.subject) }
    }
}
