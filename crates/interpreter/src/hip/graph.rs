//! Capturing a stream's launches, and replaying them. A copy cannot be captured here.

use super::{give, status};
use crate::fault::{Fault, require};
use cubecl_hip_sys::{HIP_SUCCESS, hipError_t, hipStream_t};
use std::collections::BTreeMap;
use std::ffi::{c_uint, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

type Work = Arc<dyn Fn() -> Result<(), Fault> + Send + Sync>;
type Graph = Vec<Work>;

/// By stream.
fn captures() -> MutexGuard<'static, BTreeMap<usize, Graph>> {
    static CAPTURES: Mutex<BTreeMap<usize, Graph>> = Mutex::new(BTreeMap::new());
    CAPTURES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Does it now, unless the stream is being captured.
pub fn submit(stream: hipStream_t, work: Work) -> hipError_t {
    let is_captured =
        captures().get_mut(&stream.addr()).map(|graph| graph.push(work.clone())).is_some();
    if is_captured { HIP_SUCCESS } else { status(work()) }
}

pub fn require_no_capture(stream: hipStream_t) -> Result<(), Fault> {
    require(!captures().contains_key(&stream.addr()), "a copy was made during a capture")
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamBeginCapture(stream: hipStream_t, _: c_uint) -> hipError_t {
    status(require(
        captures().insert(stream.addr(), Graph::new()).is_none(),
        "a capture has begun already",
    ))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipStreamEndCapture(stream: hipStream_t, to: *mut *mut Graph) -> hipError_t {
    match captures().remove(&stream.addr()) {
        Some(graph) => unsafe { give(to, Box::into_raw(Box::new(graph))) },
        None => status(require(false, "no capture has begun")),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipStreamIsCapturing(stream: hipStream_t, to: *mut c_uint) -> hipError_t {
    unsafe { give(to, captures().contains_key(&stream.addr()).into()) }
}

/// CubeCL asks only to look for allocations, and there are none to show.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipGraphGetNodes(_: &Graph, _: *mut c_void, count: *mut usize) -> hipError_t {
    unsafe { give(count, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGraphInstantiate(
    to: *mut *mut Graph,
    graph: &Graph,
    _: *mut c_void,
    _: *mut c_void,
    _: usize,
) -> hipError_t {
    unsafe { give(to, Box::into_raw(Box::new(graph.clone()))) }
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphUpload(_: &Graph, _: hipStream_t) -> hipError_t {
    HIP_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphLaunch(graph: &Graph, _: hipStream_t) -> hipError_t {
    status(graph.iter().try_for_each(|work| work()))
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphDestroy(_: Box<Graph>) -> hipError_t {
    HIP_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphExecDestroy(_: Box<Graph>) -> hipError_t {
    HIP_SUCCESS
}
