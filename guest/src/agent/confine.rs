//! What a container gives up before its first command, beyond what its namespaces hide.

use std::io;
use std::mem::offset_of;
use std::path::Path;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, ENOSYS, EPERM,
    SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, seccomp_data, sock_filter,
};
use rustix::mount::{MountFlags, mount, mount_bind, mount_remount};
use rustix::thread::{self, CapabilitySet, CapabilitySets, CpuSet};

use super::jobs::RUNTIME_ENV;
use super::sys;

/// On a tmpfs, so that no commit has it.
const APT_CONFIG: &str = "/dev/.sbx-apt.conf";
/// Enough to install packages and to change users.
const KEPT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);
/// All that `/proc` has besides processes is the host's, and yields to user 0 with no capability.
const HIDDEN: [&str; 7] = ["acpi", "asound", "kcore", "keys", "sched_debug", "scsi", "timer_list"];
/// These are the host's own nodes, whose modes root could change.
const DEVICES: [&str; 6] = ["full", "null", "random", "tty", "urandom", "zero"];
/// Calls that reach past namespaces, or open large parts of the kernel.
const ABSENT: [libc::c_long; 8] = [
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_io_uring_setup,
    libc::SYS_syslog,
];
#[cfg(target_arch = "x86_64")]
const CHOWNS: [libc::c_long; 4] =
    [libc::SYS_fchownat, libc::SYS_fchown, libc::SYS_chown, libc::SYS_lchown];
#[cfg(not(target_arch = "x86_64"))]
const CHOWNS: [libc::c_long; 2] = [libc::SYS_fchownat, libc::SYS_fchown];
const AUDIT_ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
const FIRST_X32_CALL: u32 = 0x4000_0000;

pub fn confine(cpus: usize) -> io::Result<()> {
    let has_one_id = sys::has_one_id();
    if has_one_id {
        // Or apt would fail to become a user of its own.
        std::fs::write(APT_CONFIG, "APT::Sandbox::User \"root\";\n")?;
        RUNTIME_ENV.get_or_init(|| &[("APT_CONFIG", APT_CONFIG)]);
    } else {
        shield_host()?;
    }
    if cpus > 0 {
        keep_cpus(cpus)?;
    }
    sys::filter_calls(&mut filter(has_one_id, cpus > 0))?;
    thread::clear_ambient_capability_set()?;
    for number in 0..u64::BITS {
        let capability = CapabilitySet::from_bits_retain(1 << number);
        if !KEPT.contains(capability)
            && thread::capability_is_in_bounding_set(capability) == Ok(true)
        {
            thread::remove_capability_from_bounding_set(capability)?;
        }
    }
    let inheritable = CapabilitySet::empty();
    Ok(thread::set_capabilities(
        None,
        CapabilitySets { effective: KEPT, permitted: KEPT, inheritable },
    )?)
}

fn shield_host() -> io::Result<()> {
    let read_only = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID;
    for entry in std::fs::read_dir("/proc")? {
        let entry = entry?;
        let (name, path, kind) = (entry.file_name(), entry.path(), entry.file_type()?);
        if kind.is_symlink() || name == "1" {
            continue;
        }
        match HIDDEN.iter().any(|hidden| name == *hidden) {
            true if kind.is_dir() => mount("tmpfs", &path, "tmpfs", MountFlags::empty(), None)?,
            true => mount_bind("/dev/null", &path)?,
            false => mount_bind(&path, &path)?,
        }
        mount_remount(&path, read_only, "")?;
    }
    Ok(DEVICES
        .iter()
        .try_for_each(|name| mount_remount(Path::new("/dev").join(name), read_only, ""))?)
}

/// They start at the present one, where the kernel found room, so that containers spread out.
fn keep_cpus(count: usize) -> io::Result<()> {
    let (allowed, mut kept) = (thread::sched_getaffinity(None)?, CpuSet::new());
    let first = thread::sched_getcpu();
    let all = (first..CpuSet::MAX_CPU).chain(0..first).filter(|cpu| allowed.is_set(*cpu));
    all.take(count).for_each(|cpu| kept.set(cpu));
    Ok(thread::sched_setaffinity(None, &kept)?)
}

fn filter(has_one_id: bool, keeps_cpus: bool) -> Vec<sock_filter> {
    let op = |code: u32, k: u32, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| op(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let answer = |action| op(BPF_RET, action, 0, 0);
    let fail = |errno: i32| answer(SECCOMP_RET_ERRNO | errno as u32);
    let if_call = |call: libc::c_long, length| op(BPF_JMP | BPF_JEQ, call as u32, 0, length);
    let mut filter = vec![
        load(offset_of!(seccomp_data, arch)),
        op(BPF_JMP | BPF_JEQ, AUDIT_ARCH, 1, 0),
        answer(SECCOMP_RET_KILL_PROCESS),
        load(offset_of!(seccomp_data, nr)),
        op(BPF_JMP | BPF_JGE, FIRST_X32_CALL, 0, 1),
        fail(ENOSYS),
    ];
    let mut refuse = |calls: &[libc::c_long], errno| {
        filter.extend(calls.iter().flat_map(|call| [if_call(*call, 1), fail(errno)]));
    };
    refuse(&ABSENT, ENOSYS);
    if keeps_cpus {
        refuse(&[libc::SYS_sched_setaffinity], EPERM);
    }
    if has_one_id {
        // With one id there is no owner to change, and archivers stop at an error.
        refuse(&CHOWNS, 0);
    } else {
        // In a user namespace of its own, the host's root could mount its cgroups and lift its limits.
        refuse(&[libc::SYS_clone3], ENOSYS);
        for call in [libc::SYS_clone, libc::SYS_unshare] {
            filter.extend([
                if_call(call, 4),
                load(offset_of!(seccomp_data, args)),
                op(BPF_JMP | BPF_JSET, libc::CLONE_NEWUSER as u32, 0, 1),
                fail(EPERM),
                answer(SECCOMP_RET_ALLOW),
            ]);
        }
    }
    filter.push(answer(SECCOMP_RET_ALLOW));
    filter
}
