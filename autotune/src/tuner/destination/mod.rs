//! Adding to a profile that another tuner may be adding to as well.

use serde::Serialize;
use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, Value, value};
use turboquant_core::PlanSource;
use turboquant_core::file::write_whole;
use turboquant_kernels::KERNEL_VERSION;
use turboquant_runtime::plans::Plan;
use turboquant_runtime::plans::profile::{
    Entry, Identity, Profile, ProfileError, ProfileFault, VERSION, read, warn_once,
};

/// The profile that a tuner writes.
pub(crate) struct Destination {
    pub path: PathBuf,
    pub device: Identity,
    /// Whether it is the user's own profile, and so can be nothing else of value.
    pub is_users: bool,
}

impl Destination {
    /// Makes the file if there is none, so that a fault shows before any tuning does.
    pub fn open(&self) -> Result<Profile, ProfileError> {
        self.edit(|_, _| Ok(()))
    }

    /// Sets one entry, and leaves the rest of the file as it is now.
    pub fn save(&self, entry: &Entry) -> Result<(), ProfileError> {
        let set = |document: &mut DocumentMut, profile: &Profile| {
            let written = document.remove("entry").filter(|_| !profile.entries().is_empty());
            let tables = written.map_or(Ok(ArrayOfTables::new()), Item::into_array_of_tables);
            let mut tables =
                tables.map_err(|_| ProfileFault::corrupt("its entries are not tables"))?;
            let place = profile.entries().iter().position(|known| known.key == entry.key);
            if place.is_none() {
                tables.push(Table::new());
            }
            write_entry(
                entry,
                tables.get_mut(place.unwrap_or(profile.entries().len())).expect("each has a table"),
            );
            document.insert("entry", tables.into());
            Ok(())
        };
        self.edit(set).map(drop)
    }

    /// Returns the profile as it was before `change`.
    fn edit(
        &self,
        change: impl FnOnce(&mut DocumentMut, &Profile) -> Result<(), ProfileFault>,
    ) -> Result<Profile, ProfileError> {
        let edit = || {
            let _lock = lock(&self.path).map_err(unwritable)?;
            let text = self.usable_text()?;
            let profile = Profile::parse(&text)?;
            let mut document = text.parse().map_err(ProfileFault::corrupt)?;
            change(&mut document, &profile)?;
            write_whole(&self.path, document.to_string()).map_err(unwritable)?;
            Ok(profile)
        };
        edit().map_err(|fault: ProfileFault| fault.in_file(&self.path))
    }

    fn usable_text(&self) -> Result<String, ProfileFault> {
        let checked = read(&self.path).and_then(|text| {
            if text.trim().is_empty() {
                return Err(ProfileFault::Missing);
            }
            let profile = Profile::parse_for(&text, &self.device)?;
            let starting = ProfileFault::Unwritable {
                reason: "it holds starting values, and not measured ones".into(),
            };
            if profile.measured { Ok((text, profile.is_current())) } else { Err(starting) }
        });
        match checked {
            Err(ProfileFault::Missing) => {}
            // Its times cannot stand beside those of these kernels.
            Ok((_, false)) => self.set_aside("it was tuned on older kernels")?,
            Err(fault @ (ProfileFault::Corrupt { .. } | ProfileFault::Foreign { .. }))
                if self.is_users =>
            {
                self.set_aside(fault)?;
            }
            other => return other.map(|(text, _)| text),
        }
        let mut document = DocumentMut::new();
        document["version"] = value(i64::from(VERSION));
        document["kernels"] = value(i64::from(KERNEL_VERSION));
        document["device"] = value(&self.device.device);
        document["runtime"] = value(&self.device.runtime);
        document["measured"] = value(true);
        Ok(format!("# Launch plans, written by `turboquant tune`.\n{document}"))
    }

    fn set_aside(&self, fault: impl Display) -> Result<(), ProfileFault> {
        let mut names = (1..).map(|number| self.path.with_added_extension(format!("old{number}")));
        let aside = names.find(|name| !name.exists()).expect("there is no last name");
        fs::rename(&self.path, &aside).map_err(unwritable)?;
        let source = PlanSource::Named(self.path.as_path().into());
        warn_once(&source, format_args!("moved {source} to {}: {fault}", aside.display()));
        Ok(())
    }
}

fn unwritable(error: io::Error) -> ProfileFault {
    ProfileFault::Unwritable { reason: error.to_string() }
}

/// The file itself is replaced by each write, so its folder is locked. Where a folder cannot be, a
/// file beside it is.
fn lock(path: &Path) -> io::Result<File> {
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.with_file_name("");
    fs::create_dir_all(&folder)?;
    let locked = |file: File| file.lock().map(|()| file);
    File::open(folder)
        .and_then(locked)
        .or_else(|_| File::create(path.with_added_extension("lock")).and_then(locked))
}

/// Sets its fields in `table`, whose comments stay.
fn write_entry(entry: &Entry, table: &mut Table) {
    let plan = match entry.plan {
        Plan::Store(plan) => inline(plan),
        Plan::Attention(plan) => inline(plan),
        other => unreachable!("`{other}` is of no kind of call"),
    };
    let fields = [
        ("key", Some(inline(entry.key))),
        ("plan", Some(plan)),
        ("default_us", entry.default_us.map(Value::from)),
        ("best_us", entry.best_us.map(Value::from)),
        ("complete", Some(entry.complete.into())),
    ];
    for (name, value) in fields {
        let Some(mut value) = value else {
            table.remove(name);
            continue;
        };
        if let Some(old) = table.get(name).and_then(Item::as_value) {
            *value.decor_mut() = old.decor().clone();
        }
        table[name] = Item::Value(value);
    }
}

fn inline(fields: impl Serialize) -> Value {
    let mut text = String::new();
    fields
        .serialize(toml::ser::ValueSerializer::new(&mut text))
        .expect("a key or plan has plain fields");
    text.parse().expect("that was TOML")
}

#[cfg(test)]
mod tests;
