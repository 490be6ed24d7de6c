//! The benchmark matrix behind `turboquant bench` and `turboquant report`.
//!
//! A [`Matrix`] lists the cells, a [`Run`] measures them beside their peers into [`Results`], and a
//! [`Report`] renders the results of several devices.
//!
//! It is a part of the `turboquant` command, and no API: any release may change it.

#![doc(hidden)]

mod burn_peer;
mod input;
mod machine;
mod matrix;
mod model;
mod ours;
mod python_peers;
mod report;
mod results;
mod run;
mod workers;

pub use input::InputError;
pub use machine::{COMMIT, driver_of};
pub use matrix::{Library, Matrix};
pub use report::Report;
pub use results::{Results, Row};
pub use run::Run;
pub use workers::Workers;
