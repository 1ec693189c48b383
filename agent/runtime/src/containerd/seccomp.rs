//! System calls that no function needs, and that open much of the kernel to attack.

use rustix::fs::FallocateFlags;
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

/// `FS_IOC_RESVSP`, `FS_IOC_RESVSP64` and `FS_IOC_ZERO_RANGE`, which are older forms of `fallocate`.
const ALLOCATING_IOCTLS: [u32; 3] = [0x4030_5828, 0x4030_582a, 0x4030_5839];

/// Returns the filter. It lists no `architectures`, so a call through another ABI is fatal and
/// cannot get round it.
pub(super) fn profile() -> Value {
    let new_user = UnshareFlags::NEWUSER.bits();
    let mut profile = json!({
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
    });
    // These could take a whole disk before the agent sees it. Programs fall back to writing.
    let unsupported = |name: &str, mask: u32, value: u32| {
        json!({
            "names": [name],
            "action": "SCMP_ACT_ERRNO",
            "errnoRet": Errno::OPNOTSUPP.raw_os_error(),
            "args": [{ "index": 1, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value }],
        })
    };
    let rules = profile["syscalls"].as_array_mut().expect("it is a list");
    rules.push(unsupported("fallocate", FallocateFlags::PUNCH_HOLE.bits(), 0));
    rules.extend(ALLOCATING_IOCTLS.map(|request| unsupported("ioctl", u32::MAX, request)));
    profile
}
