//! The tuned plans of one device, as a TOML file.

mod entry;
mod identity;
mod sources;

pub use entry::Entry;
pub use identity::Identity;
pub use sources::{Loaded, shipped, sources, warn_once};

use serde::Deserialize;
use std::io;
use std::path::{Path, PathBuf};
use turboquant_core::file::read_text;
use turboquant_kernels::KERNEL_VERSION;

/// Of the file's format.
pub const VERSION: u32 = 1;

/// The tuned plans of one device.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    version: u32,
    kernels: u32,
    device: String,
    runtime: String,
    /// Whether its plans were timed, and are not just starting values.
    pub measured: bool,
    #[serde(default, rename = "entry")]
    pub(crate) entries: Vec<Entry>,
    /// Entries of older kernels that these cannot read.
    #[serde(skip)]
    pub(crate) left_out: usize,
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
        "it was tuned on version {kernels} of the kernels, and these are the older version {KERNEL_VERSION}"
    )]
    NewerKernels { kernels: u32 },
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
    /// With the file that has it.
    pub fn in_file(self, path: &Path) -> ProfileError {
        ProfileError { path: path.to_owned(), fault: Box::new(self) }
    }

    /// That of a file that cannot be parsed.
    pub fn corrupt(reason: impl ToString) -> Self {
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

    /// Whether it was tuned on these kernels. The plans of an older one may no longer be the best.
    pub fn is_current(&self) -> bool {
        self.kernels == KERNEL_VERSION
    }

    /// Its plans.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The same from its text.
    pub fn parse_for(text: &str, device: &Identity) -> Result<Self, ProfileFault> {
        let profile = Self::parse(text)?;
        profile.check(device).map(|()| profile)
    }

    /// A profile of any device. The versions come first, since another may have other fields.
    pub fn parse(text: &str) -> Result<Self, ProfileFault> {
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
            Versions { kernels: Some(kernels), .. } if kernels > KERNEL_VERSION => {
                Err(ProfileFault::NewerKernels { kernels })
            }
            Versions { kernels: Some(kernels), .. } if kernels < KERNEL_VERSION => {
                let mut table: toml::Table = toml::from_str(text).map_err(corrupt)?;
                let written: Vec<toml::Value> = table
                    .remove("entry")
                    .map_or(Ok(Vec::new()), toml::Value::try_into)
                    .map_err(corrupt)?;
                let entries: Vec<Entry> =
                    written.iter().filter_map(|entry| entry.clone().try_into().ok()).collect();
                Self {
                    left_out: written.len() - entries.len(),
                    entries,
                    ..table.try_into().map_err(corrupt)?
                }
                .without_repeats()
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

/// The text of a profile.
pub fn read(path: &Path) -> Result<String, ProfileFault> {
    read_text(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => ProfileFault::Missing,
        io::ErrorKind::InvalidData => ProfileFault::corrupt(error),
        _ => ProfileFault::Unreadable { reason: error.to_string() },
    })
}

#[cfg(test)]
mod tests;
