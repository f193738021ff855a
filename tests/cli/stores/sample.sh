#!/usr/bin/env bash
# Run as root in an empty directory, this fills $SBX_STORE with every kind of object and entry,
# and leaves a bundle and a remote in it.
# Each release's result is kept beside it, and is never made again. v1 has no repo `steps`.
set -euo pipefail

mkdir -p files/wide && cd files
seq 40000 >large
truncate -s 1M sparse && echo end >>sparse
touch empty wide/{100..399}
echo one >text && ln text twin && ln -s text symlink
setfattr -n user.key -v value text
mkfifo fifo && mknod char c 1 3 && mknod block b 8 0
sbx init --repo files
sbx commit -m first --author agent --meta step=1 --request-id once
sbx tag v1
seq 40001 >large
sbx commit -b side -m second --author agent
sbx checkout main
echo two >>text
sbx commit -m third --author agent
sbx merge side
sbx annotate HEAD reward=1
echo unsaved >text
sbx rollback
sbx config set undo-window 5200w
cd ..

seq 60000 >memory && truncate -s 5M memory
echo state >vmstate
vm=(commit --repo vm --author agent --memory memory --vmstate vmstate --disk root=files/large)
sbx "${vm[@]}" --machine '{"vcpus":1}'
printf changed | dd of=memory bs=1 seek=5000 conv=notrunc status=none
sbx "${vm[@]}"

# Machine code is filtered before it is compressed, and a full log segment is sealed.
mkdir long
for _ in $(seq 30000); do printf '\xe8\x10\0\0\0'; done >long/code
sbx commit -q --repo long --author agent --dir long
for note in $(seq 20); do sbx annotate main --repo long "note=$(printf '%060000d' "$note")"; done
sbx gc

mkdir pruned
for step in $(seq 40); do
    echo "$step" >pruned/step
    sbx commit -q --repo pruned --author agent --dir pruned
done
sbx prune --repo pruned --keep-last 1

sbx export main --repo pruned -o pruned.bundle
sbx remote add origin "file://$PWD/remote" --repo pruned
sbx push --repo pruned
sbx remote rm origin --repo pruned

# A step's attachments and compacted frames, also on a shared remote and in a bundle, both encrypted.
mkdir steps && cd steps
sbx init --repo steps
sbx exec --author agent -- sh -c 'seq 50000 >made; echo said'
sbx gc --compact
sbx key new ../key
sbx export main -o ../steps.bundle --key ../key
sbx remote add origin "file://${PWD%/*}/shared" --shared --key ../key
sbx push
sbx remote rm origin
cd ..
mv pruned.bundle remote steps.bundle shared key "$SBX_STORE"
