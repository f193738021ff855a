//! Checkpoints that another orchestrator took.

use serde_json::json;

use crate::common::TestEnv;

/// Each checkpoint replaces the last in one directory. The counter is in the shell's memory.
const SCRIPT: &str = r#"
mkdir root image; tar -xf image.tar -C root
runsc() {
    command runsc --root state --network=none --ignore-cgroups "$@" </dev/null >log 2>&1 ||
        { cat log >&2; false; }
}
tick() { runsc exec "$1" /bin/sh -c 'until test -p /dev/say; do sleep 0.01; done; echo >/dev/ask; head -1 /dev/say >/out/n'; cat out/n; }
trap 'runsc delete --force first; runsc delete --force second' EXIT
mkdir out; runsc run --detach first; sbx init image >&2
for step in 1 2 3; do
    tick first
    rm -f image/*; runsc checkpoint --leave-running --compression=none --image-path image first
    sbx -C image commit --json >commit.json
done
sbx checkout main~1 --repo image --to older >&2
runsc restore --detach --image-path older second
tick second
"#;

#[test]
#[ignore = "needs root and runsc"]
fn they_share_their_memory_and_restore_from_a_checkout() {
    let env = TestEnv::new();
    env.image();
    let program = "head -c 20000000 /dev/urandom >/dev/ballast; mkfifo /dev/ask /dev/say
        while read _; do echo $((++n)); done <>/dev/ask 1<>/dev/say";
    let config = json!({
        "ociVersion": "1.0.2",
        "root": { "path": "root", "readonly": true },
        "process": { "cwd": "/", "args": ["/bin/sh", "-c", program], "env": ["PATH=/bin"] },
        "mounts": [{ "destination": "/out", "type": "bind", "source": env.join("out") }],
    });
    env.write("config.json", config.to_string());
    assert_eq!(env.sh(SCRIPT), "1\n2\n3\n3\n");
    let last: serde_json::Value = serde_json::from_str(&env.read("commit.json")).unwrap();
    assert!(last["stats"]["stored_bytes"].as_u64().unwrap() < 2 << 20, "{last}");
    assert_eq!(env.dir("older").sbx("status").json()["clean"], true);
}
