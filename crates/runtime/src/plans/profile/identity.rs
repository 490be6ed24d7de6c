//! What a profile is of, and where the user's is kept.

use cubecl::prelude::Client;
use std::path::PathBuf;
use std::{env, fmt};

/// A kind of device, and the way that it is reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The name that the driver gives.
    pub device: String,
    /// `cuda`, `hip` or `wgpu`.
    pub runtime: String,
}

impl Identity {
    /// `device` is the name that the driver gives, and `runtime` is `cuda`, `hip` or `wgpu`.
    pub fn new(device: &str, runtime: &str) -> Self {
        Self { device: device.to_owned(), runtime: runtime.to_owned() }
    }

    /// That of a client's device.
    pub fn of(client: &Client) -> Self {
        // wgpu's name has its shader language after it.
        let runtime = client.name().split('<').next().unwrap_or_default();
        Self::new(&client.properties().identity.name, runtime)
    }

    /// Where the user's own profile of it is, or will be: in `TURBOQUANT_PROFILE_DIR`, or else under
    /// the user's configuration folder if there is one.
    pub fn user_profile(&self) -> Option<PathBuf> {
        let usual = || Some(dirs::config_dir()?.join("turboquant").join("profiles"));
        Some(path_in("TURBOQUANT_PROFILE_DIR").or_else(usual)?.join(self.slug() + ".toml"))
    }

    /// Both, as a part of a file's name.
    pub fn slug(&self) -> String {
        let name = format!("{} {}", self.device, self.runtime).to_lowercase();
        let words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
        words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-")
    }
}

pub(super) fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} under {}", self.device, self.runtime)
    }
}
