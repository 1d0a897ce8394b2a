//! The device filter of cgroup v2, which is a BPF program.

use super::check;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// An operation, its two registers, its offset and its constant.
#[derive(Clone, Copy)]
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SET: u8 = 0xb7;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

fn instruction(operation: u8, target: u8, source: u8, offset: i16, constant: i32) -> Instruction {
    let registers = if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
    Instruction(operation, registers, offset, constant)
}

/// Register 1 points to the kind of device, its major and its minor. Register 0 is the answer.
fn program(denied: &[(u32, u32)]) -> Vec<Instruction> {
    const CHARACTER_DEVICE: i32 = 2;
    let answer = |is_allowed: bool| [instruction(SET, 0, 0, 0, is_allowed.into()), instruction(EXIT, 0, 0, 0, 0)];
    let mut program = vec![
        instruction(LOAD_WORD, 2, 1, 0, 0),
        instruction(LOAD_WORD, 3, 1, 4, 0),
        instruction(LOAD_WORD, 4, 1, 8, 0),
        instruction(AND, 2, 0, 0, 0xffff),
        instruction(SKIP_IF_EQUAL, 2, 0, 2, CHARACTER_DEVICE),
    ];
    program.extend(answer(true));
    for (major, minor) in denied {
        program.push(instruction(SKIP_UNLESS_EQUAL, 3, 0, 3, *major as i32));
        program.push(instruction(SKIP_UNLESS_EQUAL, 4, 0, 2, *minor as i32));
        program.extend(answer(false));
    }
    program.extend(answer(true));
    program
}

/// # Safety
/// `attributes` must be the start of the kernel's structure for that command, with valid pointers.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<libc::c_int> {
    // SAFETY: the caller vouches for the contents, and the kernel takes what lies beyond the size for zero.
    check(unsafe { libc::syscall(libc::SYS_bpf, command, attributes as *const T, size_of::<T>()) } as libc::c_int)
}

/// Keeps the cgroup's processes from opening these character devices, by major and minor, for as long as it exists.
pub fn deny_devices(cgroup: &File, denied: &[(u32, u32)]) -> io::Result<()> {
    const LOAD: libc::c_int = 5;
    const ATTACH: libc::c_int = 8;
    const DEVICE_PROGRAM: u32 = 15;
    const AS_DEVICE_FILTER: u32 = 6;
    const BESIDE_OTHERS: u32 = 2;
    /// The kind of program, its length, its instructions and its licence.
    #[repr(C)]
    struct Load(u32, u32, u64, u64);

    let program = program(denied);
    let load = Load(DEVICE_PROGRAM, program.len() as u32, program.as_ptr() as u64, c"Apache-2.0".as_ptr() as u64);
    // SAFETY: both pointers outlive the call, and the new descriptor has no other owner.
    let loaded = unsafe { OwnedFd::from_raw_fd(bpf(LOAD, &load)?) };
    // Unlike a link, an attachment doesn't end with the process that made it.
    let attach = [cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32, AS_DEVICE_FILTER, BESIDE_OTHERS];
    // SAFETY: it holds no pointer.
    unsafe { bpf(ATTACH, &attach) }.map(drop)
}
