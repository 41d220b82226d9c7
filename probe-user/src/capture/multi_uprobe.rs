//! Multi-uprobe links, which aya lacks. They bypass the perf machinery, and so take a tenth off each hit.
//!
//! The attributes are those of `include/uapi/linux/bpf.h`.

use anyhow::{Context, Result, bail};
use aya::{Ebpf, maps::Map};
use aya_obj::{
    Object,
    generated::{bpf_attach_type::BPF_TRACE_UPROBE_MULTI, bpf_attr, bpf_cmd, bpf_prog_type},
};
use std::{
    ffi::CString,
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
};

// SAFETY: all zeros is a valid value of this C union.
const BLANK: bpf_attr = unsafe { std::mem::zeroed() };

/// The kernel programs once more, bound to the maps that aya has made.
pub struct MultiUprobes {
    object: Object,
    /// The kernel wants the types of a program's callbacks.
    types: OwnedFd,
}

impl MultiUprobes {
    pub fn new(programs: &[u8], ebpf: &Ebpf) -> Result<Self> {
        let mut object = Object::parse(programs)?;
        let types = load_types(&mut object)?;
        let definitions = std::mem::take(&mut object.maps);
        let mut maps = Vec::new();
        for (name, map) in ebpf.maps() {
            let (Map::Array(map)
            | Map::HashMap(map)
            | Map::PerCpuArray(map)
            | Map::LruHashMap(map)
            | Map::ProgramArray(map)
            | Map::Queue(map)
            | Map::RingBuf(map)) = map
            else {
                bail!("the map {name} is of an unexpected kind");
            };
            maps.push((name, map.fd().as_fd().as_raw_fd(), definitions.get(name).context("an unknown map")?));
        }
        let code_sections = object.functions.keys().map(|&(section, _)| section).collect();
        object.relocate_maps(maps.into_iter(), &code_sections)?;
        object.relocate_calls(&code_sections)?;
        Ok(Self { object, types })
    }

    /// Attaches `program` to the sites, each a cookie and an offset, until the result is dropped.
    pub fn attach(&self, program: &str, library: &str, pid: u32, sites: &[(u64, u64)]) -> Result<OwnedFd> {
        let key = self
            .object
            .programs
            .get(program)
            .with_context(|| format!("no program {program}"))?
            .function_key();
        let function = self.object.functions.get(&key).context("a program without code")?;
        let (instructions, functions) = (&function.instructions, function.func_info.func_info_bytes());

        let mut attributes = BLANK;
        attributes.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
        attributes.__bindgen_anon_3.expected_attach_type = BPF_TRACE_UPROBE_MULTI as u32;
        attributes.__bindgen_anon_3.insns = instructions.as_ptr() as u64;
        attributes.__bindgen_anon_3.insn_cnt = instructions.len() as u32;
        attributes.__bindgen_anon_3.license = self.object.license.as_ptr() as u64;
        attributes.__bindgen_anon_3.prog_btf_fd = self.types.as_raw_fd() as u32;
        attributes.__bindgen_anon_3.func_info = functions.as_ptr() as u64;
        attributes.__bindgen_anon_3.func_info_cnt = function.func_info.len() as u32;
        attributes.__bindgen_anon_3.func_info_rec_size = function.func_info_rec_size as u32;
        let program = create(bpf_cmd::BPF_PROG_LOAD, &attributes)?;

        let (cookies, offsets): (Vec<u64>, Vec<u64>) = sites.iter().copied().unzip();
        let link = |path: &str, pid: u32| {
            let path = CString::new(path)?;
            let mut attributes = BLANK;
            attributes.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
            attributes.link_create.attach_type = BPF_TRACE_UPROBE_MULTI as u32;
            attributes.link_create.__bindgen_anon_3.uprobe_multi.path = path.as_ptr() as u64;
            attributes.link_create.__bindgen_anon_3.uprobe_multi.offsets = offsets.as_ptr() as u64;
            attributes.link_create.__bindgen_anon_3.uprobe_multi.cookies = cookies.as_ptr() as u64;
            attributes.link_create.__bindgen_anon_3.uprobe_multi.cnt = sites.len() as u32;
            attributes.link_create.__bindgen_anon_3.uprobe_multi.pid = pid;
            create(bpf_cmd::BPF_LINK_CREATE, &attributes)
        };
        // The first kernels with these links took the pid to mean one thread. The commit that mended
        // that (46ba0e49b642) also refuses a negative pid, before it finds that a folder cannot be probed.
        if link("/", u32::MAX).err().and_then(|error| error.raw_os_error()) != Some(libc::EINVAL) {
            bail!("this kernel's multi-uprobe links would miss threads");
        }
        Ok(link(library, pid)?)
    }
}

fn load_types(object: &mut Object) -> Result<OwnedFd> {
    let features = aya::features().btf().context("this kernel takes no BTF")?;
    let types = object.fixup_and_sanitize_btf(features)?.context("the programs have no BTF")?.to_bytes();
    let mut attributes = BLANK;
    attributes.__bindgen_anon_7.btf = types.as_ptr() as u64;
    attributes.__bindgen_anon_7.btf_size = types.len() as u32;
    Ok(create(bpf_cmd::BPF_BTF_LOAD, &attributes)?)
}

/// For commands that return a new descriptor. The pointers in `attributes` are only read.
fn create(command: bpf_cmd, attributes: &bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the kernel checks each pointer, and a result that is not negative is a descriptor that nobody owns.
    unsafe {
        match libc::syscall(libc::SYS_bpf, command as u32, attributes, size_of::<bpf_attr>()) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}
