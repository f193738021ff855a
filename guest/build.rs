//! Builds the agent as a static program, so that every build of sbx carries it.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=src");
    println!("cargo:rerun-if-changed=Cargo.toml");
    println!("cargo:rerun-if-changed=../net/src/inside.rs");
    println!("cargo:rerun-if-changed=../net/src/mux.rs");
    if env::var_os("CARGO_FEATURE_AGENT").is_some() {
        return Ok(());
    }
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--release", "--offline", "--bin=sbx-agent", "--features=agent"])
        .args(["--target", &target, "--target-dir"])
        .arg(&out)
        .env("CARGO_BUILD_BUILD_DIR", &out)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "s")
        .env("CARGO_PROFILE_RELEASE_LTO", "off")
        .env("CARGO_PROFILE_RELEASE_STRIP", "symbols")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the agent did not build; it links against the static C library".into());
    }
    println!("cargo:rustc-env=AGENT={}", out.join(target).join("release/sbx-agent").display());
    Ok(())
}
