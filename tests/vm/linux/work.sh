#!/usr/bin/env bash
# An agent's day in a VM, which ends with a power cut.
here=$(realpath "$(dirname "$0")")
source "$here/lib.sh"

step "a package index, on a machine of its own; the lab has no other network"
ip netns add world
ip link add wan type veth peer name wan netns world
ip addr add 11.0.0.2/24 dev wan
ip link set wan up
ip -n world addr add 11.0.0.1/24 dev wan
ip -n world link set wan up
ip netns exec world /usr/bin/python3 "$here/index.py" &

step "run"
run --to box --net public
cd box

step "a commit has what was written a moment before"
work box 'mkdir -p /app/docs; cd /app; seq 9 >text; echo a >docs/a; echo b >docs/b; : >>/etc/hosts'
same "$(sbx cat HEAD:/app/text 2>&1)" "$(seq 9)"
has "$(sbx diff HEAD~1 HEAD 2>&1)" app/docs/b
same "$(sbx diff HEAD~1 HEAD 2>&1 >/dev/null)" ""

step "pip, and a server"
work box 'pip install -q --break-system-packages --disable-pip-version-check --timeout 300 \
    --trusted-host 11.0.0.1 --index-url http://11.0.0.1/simple counter'
sbx exec --detach -- counter
until visits box 2>/dev/null; do sleep 5; done
sbx commit -m serving

step "forks"
sbx fork -n 3 --to ../try
who='hostname; cat /etc/machine-id /proc/sys/kernel/random/{boot_id,uuid}'
same "$(for vm in box try/{1,2,3}; do look "$vm" "$who"; done | sort -u | wc -l)" 16
same "$(visits try/3)" 2
clock_is_right try/3

step "merge"
work try/3 'cd /app; sed -i 1s/.*/theirs/ text; rm docs/a; echo new >new; ln new link'
work try/2 'sed -i 9s/.*/other/ /app/text'
look box 'sed -i 9s/.*/ours/ /app/text'
same "$(visits box)" 2
sbx merge try/3
files='cd /app; head -n 1 text; tail -n 1 text; ls docs; stat -c %h link || true'
same "$(look box "$files" | xargs)" "theirs ours b 2"
same "$(visits box)" 3
same "$(sbx cat HEAD:/app/new)" new
has "$(refused sbx merge try/2)" app/text
same "$(look box "$files" | xargs)" "theirs ours b 2"

step "revert, undo and restore"
merged=$(sbx commit -q)
work box 'echo late >/app/late'
sbx revert HEAD
look box '! test -e /app/late'
sbx undo
look box 'test -e /app/late'
sbx restore try/1 /app/docs
same "$(look box "$files" | xargs)" "theirs ours a b 2"
same "$(visits box)" 4
sbx workspace rm ../try/1
sbx vm stop ../try/2 --discard
sbx vm stop ../try/3 --discard

step "rollback"
sbx rollback "$merged"
clock_is_right box
same "$(visits box)" 4

step "deleted blocks leave the disk"
work box 'head -c 4M /dev/urandom >/app/big'
work box 'rm /app/big'
pages() { sbx diff "$1" "$2" | sed -n 's|^# disks/rootfs: \([0-9]*\) of .*|\1|p'; }
(($(pages HEAD~2 HEAD~1) > 1024 && $(pages HEAD~2 HEAD) < 100))

step "a guest that kills its agent, and one that stops it"
agent='grep -lx init /proc/*/comm | cut -d/ -f3 | grep -vx 1'
sbx exec --no-commit --detach -- bash -c "sleep 10; kill -9 \$($agent)"
sleep 20
same "$(visits box)" 5
sbx exec --no-commit --detach -- bash -c "sleep 10; kill -STOP \$($agent)"
sleep 20
has "$(sbx commit -m stuck 2>&1)" "has not answered"
sbx rollback "$merged"
same "$(visits box)" 4

step "the VM outlives its server"
sbx serve --stop
same "$(visits box)" 5

step "a second sandbox is a restore"
packs() { du -sb "$SBX_STORE/packs" | cut -f1; }
before=$(packs)
(cd .. && run --to second)
(($(packs) - before < 1 << 20))
look second '! test -e /app'

step "a power cut"
work box 'echo kept >/app/last'
look box 'echo unsaved >/app/last'
touch /out/cut
echo b >/proc/sysrq-trigger
