#!/usr/bin/env bash
# A sandbox of a user who may open the devices, and has no other privilege.
source "$(dirname "$0")/lib.sh"
chmod 666 /dev/kvm /dev/fuse /dev/net/tun

# The project may lie where that user cannot go.
mkdir -p user/{lab,root/bin}
cd user
touch sbx firecracker
mount --bind "$lab" lab
mount --bind "$(command -v sbx)" sbx
mount --bind "$SBX_FIRECRACKER" firecracker
cp /bin/busybox root/bin
tar -C root -cf image.tar .
chown nobody .
export HOME=$PWD SBX_STORE=$PWD/store SBX_FIRECRACKER=$PWD/firecracker
sbx() { setpriv --reuid nobody --regid nogroup --clear-groups "$HOME/sbx" "$@"; }
page() { timeout 120 busybox wget -qO- http://127.0.0.1:8080/; }

step "run, with a published port"
sbx run image.tar --to box --kernel lab/vmlinux --modules lab/modules --mem 160M -p 8080:80
sbx -C box exec -- busybox sh -ec 'busybox nproc >/tmp/index.html; busybox httpd -h /tmp'
same "$(page)" 2

step "a connection wakes it"
sbx vm suspend box
same "$(page)" 2

step "stop, resume and fork"
sbx vm stop box
sbx vm resume box
sbx -C box fork --to ../try
same "$(sbx -C try/1 exec -- busybox id -u)" 0
sbx serve --stop --all
