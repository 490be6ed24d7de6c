//! Keeping compiled kernels and burn's tuning from one start to the next.

use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

/// Before any device is opened. A folder that the user's `cubecl.toml` names is kept.
pub fn enable() {
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    config.compilation.cache = true;
    // CubeCL's default is inside whatever Cargo project the command is run from.
    if let (CacheConfig::Target, Some(folder)) = (&config.environment.path, dirs::cache_dir()) {
        config.environment.path = CacheConfig::Directory(folder.join("turboquant").join("kernels"));
    }
    CubeClRuntimeConfig::set(config);
}
