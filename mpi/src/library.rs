//! Calling MPI only while it runs.
//!
//! The program may end MPI while a team is alive, and a call after that would abort the process. MPI announces its
//! end by deleting the attributes of `MPI_COMM_SELF`, so one of those closes the lock that every call takes.

use std::ffi::{c_int, c_void};
use std::ptr;

use mpi::ffi;
use parking_lot::Mutex;
use symgpu_hal::{Error, ErrorKind, Result};

#[derive(PartialEq)]
enum State {
    Unknown,
    Running,
    Ended,
}

static STATE: Mutex<State> = Mutex::new(State::Unknown);

/// Runs calls of MPI, which stays up meanwhile.
pub fn with_mpi<T>(calls: impl FnOnce() -> Result<T>) -> Result<T> {
    let refuse = |cause| Err(Error::new(ErrorKind::InvalidState, cause));
    let mut state = STATE.lock();
    if *state == State::Ended || mpi::environment::is_finalized() {
        return refuse("MPI has been finalised; finish the team's work and drop it before MPI ends");
    }
    if *state == State::Unknown {
        if !mpi::environment::is_initialized() {
            return refuse(
                "MPI is not initialised; call mpi::initialize_with_threading(Threading::Multiple) first",
            );
        }
        require_this_thread()?;
        let mut key = 0;
        // SAFETY: MPI is running, and the callback has the signature that it asks for.
        unsafe {
            check(ffi::MPI_Comm_create_keyval(Some(not_copied), Some(ended), &mut key, ptr::null_mut()))?;
            check(ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut()))?;
        }
        *state = State::Running;
    }
    calls()
}

/// Refuses a thread that MPI's thread level does not allow to call. MPI is running.
pub fn require_this_thread() -> Result<()> {
    let (level, mut is_main) = (mpi::environment::threading_support(), 0);
    // SAFETY: any thread may ask this.
    check(unsafe { ffi::MPI_Is_thread_main(&mut is_main) })?;
    if is_main != 0 || level >= mpi::Threading::Serialized {
        return Ok(());
    }
    let cause =
        format!("MPI's thread level is {level:?}, so only its main thread may form a team; ask for Multiple");
    Err(Error::new(ErrorKind::InvalidState, cause))
}

unsafe extern "C" fn not_copied(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes a place for the answer.
    unsafe { copied.write(0) };
    0
}

unsafe extern "C" fn ended(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    *STATE.lock() = State::Ended;
    0
}

pub fn check(code: c_int) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let (mut text, mut length) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the buffer has the size that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut length) };
    let text = String::from_utf8_lossy(text.get(..length as usize).unwrap_or_default());
    Err(Error::new(ErrorKind::Driver, format!("MPI failed: {text}")).with_vendor_code(code))
}
