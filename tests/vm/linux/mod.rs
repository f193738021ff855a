//! Debian under Debian's kernel, through `sbx run`. Not every KVM can boot that, and none can have
//! its power cut, so the scripts beside this file run in the emulated host of `scripts/kvm-lab`.

mod firecracker {
    use std::path::Path;
    use std::process::Command;
    use std::{env, fs};

    use crate::common::tool;

    #[test]
    #[ignore = "needs root, SBX_FIRECRACKER and QEMU"]
    fn an_image_is_run_forked_merged_and_kept_through_a_power_cut() {
        let project = Path::new(env!("CARGO_MANIFEST_DIR"));
        let lab = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kvm-lab");
        let (image, cut) = (lab.join("debian.tar"), lab.join("out/cut"));
        fs::create_dir_all(&lab).unwrap();
        if !image.exists() {
            let (mut make, partial) = (Command::new(tool("mmdebstrap")), lab.join("partial.tar"));
            make.args(["--quiet", "--variant=apt", "--include=python3-pip", "bookworm"]);
            assert!(make.arg(&partial).status().unwrap().success());
            fs::rename(partial, &image).unwrap();
        }
        let _ = [lab.join("scratch.ext4"), cut.clone()].map(fs::remove_file);

        let sbx = Path::new(env!("CARGO_BIN_EXE_sbx")).parent().unwrap();
        let named = env::var_os("SBX_FIRECRACKER").expect("SBX_FIRECRACKER is not set");
        let boot = |script: &str| {
            Command::new(project.join("scripts/kvm-lab"))
                .args([&lab, &project.join("tests/vm/linux").join(script), &image, &lab])
                .env("PATH", format!("{}:/usr/bin:/usr/sbin:/bin:/sbin", sbx.display()))
                .env("SBX_FIRECRACKER", fs::canonicalize(&named).unwrap())
                .status()
                .unwrap()
        };
        assert!(boot("unprivileged.sh").success());
        boot("work.sh");
        assert!(cut.exists(), "work.sh failed before the power cut");
        assert!(boot("after-the-cut.sh").success());
    }
}
