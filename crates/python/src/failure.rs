//! Our errors as Python's.

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use std::panic::{AssertUnwindSafe, catch_unwind};
use turboquant_foreign::Error;

pub struct Failure(PyErr);

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(match error {
            Error::NotBuilt { .. } | Error::Compiler { .. } | Error::Driver { .. } => {
                PyRuntimeError::new_err(error.to_string())
            }
            _ => invalid(error),
        })
    }
}

pub fn invalid(reason: impl ToString) -> PyErr {
    PyValueError::new_err(reason.to_string())
}

/// PyO3 would turn a panic into an exception that `except Exception` does not catch.
pub fn guarded<T>(work: impl FnOnce() -> Result<T, Failure>) -> PyResult<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        PyRuntimeError::new_err(format!("turboquant failed: {}", message.unwrap_or("a panic")))
    });
    outcome?.map_err(|Failure(error)| error)
}
