//! A small image to make sandboxes from.

use std::path::PathBuf;

use super::{TestEnv, Workspace, tool};

const ROOT: &str = r#"
mkdir -p image/{bin,etc,work,home/app,usr/share} && cd image
cp "$0" bin/busybox
for name in $(bin/busybox --list); do test -e "bin/$name" || echo "$name"; done |
    xargs -I{} ln -s busybox bin/{}
printf 'root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n' >etc/passwd
printf 'root:x:0:\napp:x:1000:\n' >etc/group
ln -s /usr/share share
tar --owner=0 --group=0 --numeric-owner --exclude=./home/app -cf ../image.tar .
tar --owner=1000 --group=1000 --numeric-owner -rf ../image.tar ./home/app
cd .. && rm -r image
"#;

impl TestEnv {
    /// `image.tar`: a root with BusyBox, an empty `/work`, the user `app`, and the absolute link
    /// `/share`.
    #[track_caller]
    pub fn image(&self) -> PathBuf {
        if !self.has("image.tar") {
            self.call("bash").args(["-euc", ROOT]).arg(tool("busybox")).ok();
        }
        self.join("image.tar")
    }

    /// A running sandbox of that image at `name`. `options` are those of `run`, such as `--kind`.
    #[track_caller]
    pub fn sandbox(&self, name: &str, options: &str) -> Workspace {
        self.sbx(&format!("run --to {name} {options}")).arg(self.image()).ok();
        self.existing_workspace(name)
    }
}

impl Workspace {
    /// `exec` of a shell script, with `options`.
    pub fn exec(&self, options: &str, script: &str) -> super::Call {
        self.sbx(&format!("exec -q {options} -- sh -ec")).arg(script)
    }
}
