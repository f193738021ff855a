//! `sbx doctor`.

use serde_json::Value;

use crate::common::assert_contains;
use crate::lab::Lab;

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    let mut checks = report["checks"].as_array().unwrap().iter();
    checks.find(|check| check["name"] == name).expect(name)
}

#[test]
fn every_finding_is_fine_or_comes_with_a_fix() {
    let report = Lab::with_double().sbx("doctor").json();
    for name in
        ["kvm", "firecracker", "fuse", "overlay", "userfaultfd", "reflinks", "holes (store)"]
    {
        let check = check(&report, name);
        assert_eq!(check["ok"] == true, check["fix"] == "", "{check}");
    }
    assert_contains(&check(&report, "firecracker")["detail"].to_string(), "1.16.1");
    let kvm = std::fs::File::options().read(true).write(true).open("/dev/kvm");
    assert_eq!(check(&report, "kvm")["ok"], kvm.is_ok());
}

#[test]
fn a_missing_or_false_firecracker_is_named() {
    let lab = Lab::with_double();
    for (binary, finding) in [("/no/such/firecracker", "cannot find"), ("/bin/true", "--version")] {
        let report = lab.sbx("doctor").env("SBX_FIRECRACKER", binary).json();
        let check = check(&report, "firecracker");
        assert_contains(check["detail"].as_str().unwrap(), finding);
        assert_contains(check["fix"].as_str().unwrap(), "SBX_FIRECRACKER");
    }
}
