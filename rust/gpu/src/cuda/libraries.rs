//! Finding NVIDIA's libraries. cudarc panics if one is missing, so each is probed before its first call.

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use cudarc::{cublas, driver, nvrtc};
use hilt_core::{Result, ensure, error};

use crate::lock;

pub(super) const ADVICE: &str = "install Hilt's `cuda` extra, or the CUDA toolkit";

static ROOTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Sets the folders in which NVIDIA's Python packages may be installed. The system's libraries are found too.
pub fn set_package_roots(roots: Vec<PathBuf>) {
    *lock(&ROOTS) = roots;
}

/// The CUDA version that the driver supports, as 1000 × major + 10 × minor.
pub(super) fn driver() -> Result<i32> {
    static VERSION: OnceLock<Result<i32>> = OnceLock::new();
    let start = || {
        let advice = "install NVIDIA's driver, version 525 or later";
        // SAFETY: loading the driver runs only its initialisers.
        ensure!(unsafe { driver::sys::is_culib_present() }, Unavailable, "libcuda was not found; {advice}");
        driver::result::init()
            .map_err(|cause| error!(Unavailable, "CUDA cannot start: {:?}; {advice}", cause.0))?;
        let mut version = 0;
        // SAFETY: it writes one integer.
        _ = unsafe { driver::sys::cuDriverGetVersion(&mut version) };
        ensure!(version >= 12_000, Unavailable, "the driver is too old; {advice}");
        Ok(version)
    };
    VERSION.get_or_init(start).clone()
}

/// Loads the `libraries` of a Python package, after which the system's loader knows them by name.
fn preload(cuda12_package: &str, libraries: [&str; 2]) {
    let old = driver().is_ok_and(|version| version < 13_000);
    let package = if old { cuda12_package } else { "cu13" };
    let roots = lock(&ROOTS).clone();
    let folders = roots
        .iter()
        .flat_map(|root| ["lib", "bin", "bin/x86_64"].map(|end| root.join("nvidia").join(package).join(end)));
    let files: Vec<_> = folders.filter_map(|folder| folder.read_dir().ok()).flatten().flatten().collect();
    for library in libraries {
        let starts = [format!("lib{library}.so"), format!("{library}64_")];
        let is_it =
            |name: &str| starts.iter().any(|start| name.starts_with(start)) && !name.contains(".alt.");
        if let Some(file) = files.iter().find(|file| file.file_name().to_str().is_some_and(is_it)) {
            // SAFETY: as for the driver. It is never unloaded.
            std::mem::forget(unsafe { libloading::Library::new(file.path()) });
        }
    }
}

/// NVRTC's major and minor version. It needs no GPU.
pub(super) fn nvrtc() -> Result<[i32; 2]> {
    static VERSION: OnceLock<Result<[i32; 2]>> = OnceLock::new();
    let start = || {
        preload("cuda_nvrtc", ["nvrtc-builtins", "nvrtc"]);
        // SAFETY: as for the driver.
        ensure!(unsafe { nvrtc::sys::is_culib_present() }, Unavailable, "NVRTC was not found; {ADVICE}");
        let [mut major, mut minor] = [0; 2];
        // SAFETY: it writes two integers.
        _ = unsafe { nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
        Ok([major, minor])
    };
    VERSION.get_or_init(start).clone()
}

pub(super) fn cublas() -> Result<()> {
    preload("cublas", ["cublasLt", "cublas"]);
    // SAFETY: as for the driver.
    ensure!(unsafe { cublas::sys::is_culib_present() }, Unavailable, "cuBLAS was not found; {ADVICE}");
    Ok(())
}
