//! The process's GPUs. None is touched until one is asked for.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use hilt_core::{Backend, Cancel, Device, DeviceKind, Result, ensure, error, process};

use crate::cuda::{self, Cuda};
use crate::device::{Gpu, Shared};
use crate::driver::Driver;
use crate::kernel::Dialect;
use crate::lock;
use crate::wgpu::{self, Wgpu};

enum Opened {
    Wgpu(Gpu<Wgpu>),
    Cuda(Gpu<Cuda>),
}

static OPENED: Mutex<BTreeMap<Device, &'static Opened>> = Mutex::new(BTreeMap::new());
/// Of the process that first looked for a GPU.
static GENERATION: OnceLock<u64> = OnceLock::new();

/// An error in a forked child, which has its parent's driver state but not the threads behind it.
#[inline]
pub(crate) fn check_process() -> Result<()> {
    ensure!(
        *GENERATION.get_or_init(process::generation) == process::generation(),
        FailedPrecondition,
        "a forked process cannot use a GPU once its parent has looked for one; start processes with \"spawn\""
    );
    Ok(())
}

/// The GPUs that can be seen.
pub fn list() -> Vec<Device> {
    if check_process().is_err() {
        return Vec::new();
    }
    let counts = [(DeviceKind::Cuda, cuda::count().unwrap_or(0)), (DeviceKind::Wgpu, wgpu::adapters().len())];
    counts
        .into_iter()
        .flat_map(|(kind, count)| (0..count as u16).map(move |index| Device { kind, index }))
        .collect()
}

/// The maker's name for one of the [listed](list) devices.
pub fn describe(device: Device) -> Result<String> {
    let index = usize::from(device.index);
    let adapter = match device.kind {
        DeviceKind::Cuda => return cuda::name(index),
        DeviceKind::Wgpu => wgpu::adapters().get(index),
        DeviceKind::Cpu | DeviceKind::Gpu => None,
    };
    let adapter = adapter.ok_or_else(|| error!(Unavailable, "there is no such adapter"))?;
    let (info, kind) = (adapter.get_info(), if wgpu::is_hardware(adapter) { "" } else { ", in software" });
    Ok(format!("{}, on {:?}{kind}", info.name, info.backend))
}

/// What `gpu` stands for: CUDA if there is any, and otherwise an adapter that is not software.
fn resolve(name: Device) -> Result<Device> {
    let is_hardware = || wgpu::adapters().get(usize::from(name.index)).is_some_and(wgpu::is_hardware);
    match name.kind {
        DeviceKind::Gpu if cuda::count().is_ok_and(|count| count > 0) => {
            Ok(Device { kind: DeviceKind::Cuda, ..name })
        }
        DeviceKind::Gpu if is_hardware() => Ok(Device { kind: DeviceKind::Wgpu, ..name }),
        DeviceKind::Gpu => Err(error!(
            Unavailable,
            "there is no such GPU; install its NVIDIA or Vulkan driver, or ask for a software adapter as \"wgpu\""
        )),
        _ => Ok(name),
    }
}

fn find(name: Device) -> Result<(Device, &'static Opened)> {
    check_process()?;
    let start = || {
        let (device, mut all) = (resolve(name)?, lock(&OPENED));
        if let Some(&opened) = all.get(&device) {
            return Ok((device, opened));
        }
        let opened: &Opened = Box::leak(Box::new(match device.kind {
            DeviceKind::Cuda => Opened::Cuda(Gpu::new(device, Cuda::open(device.index.into())?)),
            DeviceKind::Wgpu => Opened::Wgpu(Gpu::new(device, Wgpu::open(device.index.into())?)),
            DeviceKind::Cpu | DeviceKind::Gpu => return Err(error!(Internal, "it has no driver")),
        }));
        all.insert(device, opened);
        Ok((device, opened))
    };
    start().map_err(|error: hilt_core::Error| error.about(format_args!("cannot use {}", name.short_name())))
}

/// The device that `name` stands for, and its back end.
pub fn open(name: Device) -> Result<(Device, &'static dyn Backend)> {
    Ok(match find(name)? {
        (device, Opened::Wgpu(gpu)) => (device, gpu),
        (device, Opened::Cuda(gpu)) => (device, gpu),
    })
}

pub(crate) fn cuda(device: Device) -> Result<&'static Shared<Cuda>> {
    match find(device)?.1 {
        Opened::Cuda(gpu) => Ok(gpu.0),
        Opened::Wgpu(_) => Err(error!(InvalidArgument, "{} is not a CUDA device", device.short_name())),
    }
}

fn opened() -> Vec<&'static Opened> {
    let usable = GENERATION.get().is_some() && check_process().is_ok();
    if usable { lock(&OPENED).values().copied().collect() } else { Vec::new() }
}

/// Waits until every device is idle. A driver may crash if the process ends while it works.
pub fn finish(cancel: &Cancel) -> Result<()> {
    opened().into_iter().try_for_each(|opened| match opened {
        Opened::Wgpu(gpu) => gpu.0.driver.finish(cancel),
        Opened::Cuda(gpu) => gpu.0.driver.finish(cancel),
    })
}

/// The CUDA C of every kernel that any device has been asked for, each under a name of its own.
pub fn kernels() -> Vec<String> {
    let all = opened().into_iter().flat_map(|opened| match opened {
        Opened::Wgpu(gpu) => gpu.0.kernels(),
        Opened::Cuda(gpu) => gpu.0.kernels(),
    });
    let name = |kernel: &_| {
        format!("hilt_{:x}", std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, kernel))
    };
    all.map(|kernel| kernel.source(Dialect::Cuda(&name(&kernel)))).collect()
}
