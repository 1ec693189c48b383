//! System calls that no function needs, and that open much of the kernel to attack.

use rustix::io::Errno;
use rustix::thread::UnshareFlags;
use serde_json::{Value, json};

/// The denied calls. runc skips names that this architecture lacks.
const DENIED: &str = "
    io_uring_setup io_uring_enter io_uring_register bpf perf_event_open userfaultfd
    mount umount umount2 pivot_root chroot mount_setattr move_mount open_tree
    fsopen fsconfig fsmount fspick open_by_handle_at quotactl quotactl_fd
    add_key request_key keyctl
    init_module finit_module delete_module kexec_load kexec_file_load
    ptrace process_vm_readv process_vm_writev pidfd_getfd kcmp
    unshare setns
    acct reboot swapon swapoff syslog iopl ioperm settimeofday clock_settime";

/// Returns the filter. It lists no `architectures`, so a call through another ABI is fatal and
/// cannot get round it.
pub(super) fn profile() -> Value {
    let new_user = UnshareFlags::NEWUSER.bits();
    json!({
        "defaultAction": "SCMP_ACT_ALLOW",
        "syscalls": [
            { "names": DENIED.split_whitespace().collect::<Vec<_>>(), "action": "SCMP_ACT_ERRNO" },
            // A new user namespace would give every capability back.
            {
                "names": ["clone"],
                "action": "SCMP_ACT_ERRNO",
                "args": [
                    { "index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": new_user, "valueTwo": new_user },
                ],
            },
            // A filter cannot read the flags of `clone3`. This answer makes libc fall back to
            // `clone`.
            {
                "names": ["clone3"],
                "action": "SCMP_ACT_ERRNO",
                "errnoRet": Errno::NOSYS.raw_os_error(),
            },
        ],
    })
}
