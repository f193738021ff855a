//! Links the system's RocksDB, with bindings from its own headers. Compiling one takes 45 CPU-minutes.

#[cfg(feature = "bundled-rocksdb")]
fn main() {}

#[cfg(not(feature = "bundled-rocksdb"))]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    use std::path::PathBuf;

    /// What RocksDB may have been built with, besides the zstd that sbx has itself.
    const OPTIONAL: [&str; 7] = ["snappy", "bz2", "z", "lz4", "uring", "tbb", "numa"];

    println!("cargo:rerun-if-changed=build.rs");
    let compiler = cc::Build::new().cpp(true).try_get_compiler()?;
    let folder_of = |file: String| {
        let asked = compiler.to_command().arg(format!("-print-file-name={file}")).output().ok()?;
        let path = PathBuf::from(String::from_utf8(asked.stdout).ok()?.trim());
        path.parent().filter(|_| path.is_absolute()).map(PathBuf::from)
    };
    // Static where there is an archive: the binary then stands alone, and starts sooner.
    let link = |name: &str| {
        [("a", "static:-bundle"), ("so", "dylib")].into_iter().find_map(|(suffix, kind)| {
            let folder = folder_of(format!("lib{name}.{suffix}"))?;
            println!("cargo:rustc-link-search=native={}", folder.display());
            println!("cargo:rustc-link-lib={kind}={name}");
            Some(suffix)
        })
    };
    match link("rocksdb") {
        Some("a") => OPTIONAL.into_iter().chain(["stdc++"]).for_each(|name| _ = link(name)),
        Some(_) => {}
        None => println!(
            "cargo::error=RocksDB is not installed. Install librocksdb-dev or your system's \
             equivalent, or compile one with `--features bundled-rocksdb`"
        ),
    }
    let bindings = bindgen::builder()
        .header_contents("rocksdb.h", "#include <rocksdb/c.h>")
        .allowlist_function("rocksdb_.*")
        .generate()?;
    Ok(bindings.write_to_file(PathBuf::from(std::env::var("OUT_DIR")?).join("rocksdb.rs"))?)
}
