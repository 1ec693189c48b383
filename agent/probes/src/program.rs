//! Loading and attaching a raw tracepoint program. aya does so only through `EbpfLoader`, which
//! always parses all of the kernel's BTF and leaves some 20 MiB with the allocator.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_cmd, bpf_insn, bpf_prog_type};

pub struct Program(OwnedFd);

/// The start of the kernel's `bpf_attr` for `BPF_PROG_LOAD`. It takes the rest to be zeros.
#[repr(C)]
struct Load {
    kind: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    log_and_flags: [u64; 3],
    name: [u8; 16],
}

/// The start of `bpf_attr` for `BPF_RAW_TRACEPOINT_OPEN`.
#[repr(C)]
struct Attach {
    tracepoint: u64,
    program: u32,
    padding: u32,
}

#[expect(unsafe_code)]
impl Program {
    pub fn load(name: &str, instructions: &[bpf_insn], license: &CStr) -> io::Result<Self> {
        let mut request = Load {
            kind: bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT as u32,
            instruction_count: instructions.len() as u32,
            instructions: instructions.as_ptr() as u64,
            license: license.as_ptr() as u64,
            log_and_flags: [0; 3],
            name: [0; 16],
        };
        request.name[..15].iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from);
        // The verifier gives up with `EAGAIN` when a signal arrives.
        let mut retries = 0..5;
        loop {
            // SAFETY: the request fits the command, and what it points to is borrowed.
            match unsafe { open(bpf_cmd::BPF_PROG_LOAD, &request) } {
                Err(e) if e.kind() == io::ErrorKind::WouldBlock && retries.next().is_some() => {}
                loaded => return loaded.map(Self),
            }
        }
    }

    /// Attaches the program to a tracepoint. It runs until the returned link is closed.
    pub fn attach(&self, tracepoint: &str) -> io::Result<OwnedFd> {
        let name = CString::new(tracepoint)?;
        let program = self.0.as_raw_fd() as u32;
        let request = Attach { tracepoint: name.as_ptr() as u64, program, padding: 0 };
        // SAFETY: the request fits the command, and `name` outlives the call.
        unsafe { open(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &request) }
    }
}

/// # Safety
///
/// The command must return a new descriptor and only read `request`, whose addresses are valid.
#[expect(unsafe_code)]
unsafe fn open<T>(command: bpf_cmd, request: &T) -> io::Result<OwnedFd> {
    let request: *const T = request;
    // SAFETY: the size is the request's own, and the caller vouches for its contents.
    match unsafe { libc::syscall(libc::SYS_bpf, command as libc::c_long, request, size_of::<T>()) }
    {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }),
    }
}
