//! The profiles that a device gets, in their order of use.

use super::identity::path_in;
use super::{Identity, Profile, ProfileFault, read};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use turboquant_core::PlanSource;

/// The files of `configs/profiles`.
pub(super) const SHIPPED: &[&str] = include!(concat!(env!("OUT_DIR"), "/shipped.rs"));

/// A profile that has been read.
#[derive(Clone)]
pub struct Loaded {
    /// Where it is from.
    pub source: PlanSource,
    /// What it has.
    pub profile: Arc<Profile>,
}

/// The one that is named, the user's own and the shipped one, of those that there are.
pub fn sources(device: &Identity, named: Option<&Path>) -> Vec<Loaded> {
    let named = named.map(Path::to_owned).or_else(|| path_in("TURBOQUANT_PROFILE"));
    let users = device.user_profile().filter(|path| Some(path) != named.as_ref());
    let named =
        named.and_then(|path| file(&path, PlanSource::Named(path.as_path().into()), device));
    let users = users.and_then(|path| file(&path, PlanSource::User(path.as_path().into()), device));
    [named, users, shipped(device)].into_iter().flatten().collect()
}

fn file(path: &Path, source: PlanSource, device: &Identity) -> Option<Loaded> {
    let loaded = read(path).and_then(|text| parse_once(path, text));
    match loaded.and_then(|profile| profile.check(device).map(|()| profile)) {
        Ok(profile) => {
            if profile.left_out > 0 {
                let count = profile.left_out;
                warn_once(
                    &source,
                    format_args!(
                        "leaving out {count} of the plans of {source}, which are of older kernels"
                    ),
                );
            }
            return Some(Loaded { source, profile });
        }
        Err(ProfileFault::Missing) if matches!(source, PlanSource::User(_)) => {}
        Err(fault) => warn_once(&source, format_args!("ignoring {source}: {fault}")),
    }
    None
}

/// Every layer of a model reads the same file.
fn parse_once(path: &Path, text: String) -> Result<Arc<Profile>, ProfileFault> {
    struct Parsed {
        text: String,
        profile: Arc<Profile>,
    }
    static PARSED: Mutex<BTreeMap<Box<Path>, Parsed>> = Mutex::new(BTreeMap::new());
    let mut parsed = PARSED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = parsed.get(path).filter(|known| known.text == text) {
        return Ok(known.profile.clone());
    }
    let profile = Arc::new(Profile::parse(&text)?);
    parsed.insert(path.into(), Parsed { text, profile: profile.clone() });
    Ok(profile)
}

/// The one in the library, if there is one.
pub fn shipped(device: &Identity) -> Option<Loaded> {
    static PROFILES: LazyLock<Vec<Arc<Profile>>> = LazyLock::new(|| {
        let parse = |text: &&str| Arc::new(Profile::parse(text).expect("a test parses each"));
        SHIPPED.iter().map(parse).collect()
    });
    let suited = PROFILES.iter().filter(|profile| profile.check(device).is_ok());
    let profile = suited.max_by_key(|profile| profile.measured)?.clone();
    Some(Loaded { source: PlanSource::Shipped { measured: profile.measured }, profile })
}

/// To the program's logger if it has one, and otherwise to stderr.
pub fn warn_once(about: &PlanSource, message: impl Display) {
    static WARNED: Mutex<Vec<PlanSource>> = Mutex::new(Vec::new());
    let mut warned = WARNED.lock().unwrap_or_else(PoisonError::into_inner);
    if warned.contains(about) {
        return;
    }
    warned.push(about.clone());
    if log::log_enabled!(log::Level::Warn) {
        log::warn!("{message}");
    } else {
        // With stderr gone there is nobody to tell.
        let _ = writeln!(io::stderr(), "warning: {message}");
    }
}
