//! The tuned plans of one device, as a TOML file.

mod entry;
mod identity;
mod save;
mod sources;

pub use entry::Entry;
pub use identity::Identity;
pub(crate) use save::Destination;
pub(crate) use sources::{Loaded, shipped, sources, warn_once};

use serde::Deserialize;
use std::io;
use std::path::{Path, PathBuf};
use turboquant_core::file::read_text;
use turboquant_kernels::KERNEL_VERSION;

/// Of the file's format.
const VERSION: u32 = 1;

/// The tuned plans of one device.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    version: u32,
    kernels: u32,
    device: String,
    runtime: String,
    pub(crate) measured: bool,
    #[serde(default, rename = "entry")]
    pub(crate) entries: Vec<Entry>,
}

/// Why a profile cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum ProfileFault {
    #[error("there is no such file")]
    Missing,
    #[error("it cannot be read: {reason}")]
    Unreadable { reason: String },
    #[error("it cannot be written: {reason}")]
    Unwritable { reason: String },
    #[error("it is corrupt: {reason}")]
    Corrupt { reason: String },
    #[error("it has format version {version}, and this release reads version {VERSION}")]
    Version { version: u32 },
    #[error(
        "it is stale: it was tuned on version {kernels} of the kernels, and these are version {KERNEL_VERSION}"
    )]
    Stale { kernels: u32 },
    #[error("it is for {tuned}, and this is {present}")]
    Foreign { tuned: Identity, present: Identity },
}

/// A fault, and the file that has it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the profile {}: {fault}", path.display())]
#[non_exhaustive]
pub struct ProfileError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub fault: Box<ProfileFault>,
}

impl ProfileFault {
    fn in_file(self, path: &Path) -> ProfileError {
        ProfileError { path: path.to_owned(), fault: Box::new(self) }
    }

    fn corrupt(reason: impl ToString) -> Self {
        Self::Corrupt { reason: reason.to_string() }
    }
}

impl Profile {
    /// Reads a profile of `device`.
    pub fn load(path: &Path, device: &Identity) -> Result<Self, ProfileError> {
        read(path)
            .and_then(|text| Self::parse_for(&text, device))
            .map_err(|fault| fault.in_file(path))
    }

    /// Its plans.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    fn parse_for(text: &str, device: &Identity) -> Result<Self, ProfileFault> {
        let profile = Self::parse(text)?;
        profile.check(device).map(|()| profile)
    }

    /// The versions come first, since another may have other fields.
    fn parse(text: &str) -> Result<Self, ProfileFault> {
        #[derive(Deserialize)]
        struct Versions {
            version: u32,
            kernels: Option<u32>,
        }
        let corrupt = |error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count() + 1;
            ProfileFault::corrupt(format_args!("line {line}: {}", error.message().trim()))
        };
        match toml::from_str(text).map_err(corrupt)? {
            Versions { version, .. } if version != VERSION => {
                Err(ProfileFault::Version { version })
            }
            Versions { kernels: Some(kernels), .. } if kernels != KERNEL_VERSION => {
                Err(ProfileFault::Stale { kernels })
            }
            _ => toml::from_str::<Self>(text).map_err(corrupt)?.without_repeats(),
        }
    }

    fn without_repeats(self) -> Result<Self, ProfileFault> {
        for (index, entry) in self.entries.iter().enumerate() {
            if self.entries[..index].iter().any(|earlier| earlier.key == entry.key) {
                return Err(ProfileFault::corrupt(format_args!("it has `{}` twice", entry.key)));
            }
        }
        Ok(self)
    }

    /// Starting values serve every variant of a card, and measured ones only the very same.
    fn check(&self, present: &Identity) -> Result<(), ProfileFault> {
        let is_card = present.device == self.device
            || (!self.measured && present.device.starts_with(&self.device));
        if is_card && present.runtime == self.runtime {
            return Ok(());
        }
        let tuned = Identity::new(&self.device, &self.runtime);
        Err(ProfileFault::Foreign { tuned, present: present.clone() })
    }
}

fn read(path: &Path) -> Result<String, ProfileFault> {
    read_text(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => ProfileFault::Missing,
        io::ErrorKind::InvalidData => ProfileFault::corrupt(error),
        _ => ProfileFault::Unreadable { reason: error.to_string() },
    })
}

#[cfg(test)]
mod tests;
