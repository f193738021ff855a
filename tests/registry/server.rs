//! Debian's `docker-registry`, filled with images that umoci makes.

use serde_json::{Value, json};

use crate::common::{Running, TestEnv, wait_until};

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

pub struct Registry {
    pub port: u16,
    _process: Running,
}

impl Registry {
    /// All registries of one test share their images. `settings` are added to the configuration.
    pub fn start(env: &TestEnv, settings: Value) -> Self {
        let (dir, mut config) = (env.spare(), settings);
        config["version"] = "0.1".into();
        config["storage"] = json!({"filesystem": {"rootdirectory": env.join("registry")}});
        config["http"]["addr"] = "127.0.0.1:0".into();
        dir.write("config.yml", config.to_string());
        dir.write("log", "");
        let process =
            dir.call("bash").args(["-c", "exec docker-registry serve config.yml &>log"]).spawn();
        let port = || {
            let log = dir.read("log");
            log.split_once("listening on 127.0.0.1:")?.1.split_once(['"', ','])?.0.parse().ok()
        };
        wait_until("the registry", || port().is_some());
        Self { port: port().unwrap(), _process: process }
    }

    /// Uploads the layout's image `tag` as `app:TAG`, and returns its entry for an index.
    pub fn push(&self, env: &TestEnv, tag: &str) -> Value {
        env.sh(&format!(
            r#"for blob in image/blobs/sha256/*; do
                 to=$(curl -fsS -X POST -w '%header{{location}}' http://127.0.0.1:{}/v2/app/blobs/uploads/)
                 curl -fsS -T $blob "$to&digest=sha256:${{blob##*/}}"
               done"#,
            self.port
        ));
        let index: Value = serde_json::from_str(&env.read("image/index.json")).unwrap();
        let is_it = |it: &&Value| it["annotations"]["org.opencontainers.image.ref.name"] == tag;
        let mut entry = index["manifests"].as_array().unwrap().iter().find(is_it).unwrap().clone();
        entry.as_object_mut().unwrap().remove("annotations");
        let hex = entry["digest"].as_str().unwrap().trim_start_matches("sha256:");
        self.put(env, tag, MANIFEST, &env.read(format!("image/blobs/sha256/{hex}")));
        entry
    }

    pub fn put(&self, env: &TestEnv, tag: &str, media_type: &str, document: &str) {
        let url = format!("http://127.0.0.1:{}/v2/app/manifests/{tag}", self.port);
        let header = format!("Content-Type: {media_type}");
        let put = ["-fsS", "-X", "PUT", "-H", &header, "--data-binary", "@-", &url];
        env.call("curl").args(put).stdin(document).ok();
    }
}

/// A registry with `app:v1`, of one layer, and `app:v2`, which adds another. Also their entries.
pub fn with_images(env: &TestEnv) -> (Registry, [Value; 2]) {
    env.sh("mkdir one two; head -c 300000 /dev/urandom >one/big; echo 1 | tee one/{version,gone}
            echo 2 >two/version; touch two/.wh.gone; tar -C one -cf 1.tar .; tar -C two -cf 2.tar .
            umoci init --layout image; umoci new --image image:v1
            umoci raw add-layer --image image:v1 1.tar
            umoci raw add-layer --image image:v1 --tag v2 2.tar
            umoci config --image image:v2 --config.env A=b --config.user app --config.workingdir /srv \
                --config.entrypoint /init --config.cmd serve
            umoci gc --layout image");
    let registry = Registry::start(env, json!({}));
    let entries = ["v1", "v2"].map(|tag| registry.push(env, tag));
    (registry, entries)
}
