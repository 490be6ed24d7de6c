//! Streams and events, which have nothing to wait for. An event has the host's time, which is not a card's.

use super::give;
use cubecl_hip_sys::{HIP_SUCCESS, hipError_t, hipStream_t};
use std::ffi::c_uint;
use std::ptr::without_provenance_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

#[unsafe(no_mangle)]
unsafe extern "C" fn hipStreamCreateWithFlags(to: *mut hipStream_t, _: c_uint) -> hipError_t {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    unsafe { give(to, without_provenance_mut(NEXT.fetch_add(1, Ordering::Relaxed))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipEventCreateWithFlags(to: *mut *mut Instant, _: c_uint) -> hipError_t {
    unsafe { give(to, Box::into_raw(Box::new(Instant::now()))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipEventRecord(event: *mut Instant, _: hipStream_t) -> hipError_t {
    unsafe { give(event, Instant::now()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipEventElapsedTime(
    milliseconds: *mut f32,
    start: &Instant,
    end: &Instant,
) -> hipError_t {
    unsafe { give(milliseconds, 1e3 * end.duration_since(*start).as_secs_f32()) }
}

#[unsafe(no_mangle)]
extern "C" fn hipEventDestroy(_: Box<Instant>) -> hipError_t {
    HIP_SUCCESS
}

macro_rules! succeeding {
    ($($name:ident($($argument:ty),*);)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($(_: $argument),*) -> hipError_t {
            HIP_SUCCESS
        }
    )+};
}

succeeding! {
    hipDeviceSynchronize();
    hipThreadExchangeStreamCaptureMode(&mut c_uint);
    hipStreamDestroy(hipStream_t);
    hipStreamSynchronize(hipStream_t);
    hipStreamWaitEvent(hipStream_t, &Instant, c_uint);
    hipEventSynchronize(&Instant);
}
