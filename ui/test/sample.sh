#!/usr/bin/env bash
# Makes a history to look at, in the current directory: a scripted agent's day, and a VM's disk.
set -euo pipefail

# event NAME [KEY JSON]...
event() {
    python3 -c '
import json, sys
fields = dict(zip(sys.argv[2::2], map(json.loads, sys.argv[3::2])))
print(json.dumps({"hook_event_name": sys.argv[1], "session_id": "sample", **fields}))
' "$@" | sbx hook run claude
}
quoted() { python3 -c 'import json, sys; print(json.dumps(sys.argv[1]))' "$1"; }
prompt() { event UserPromptSubmit prompt "$(quoted "$1")"; }
edit() {
    sed -i "$2" "$1"
    event PostToolUse tool_name '"Edit"' tool_input "{\"file_path\": \"$1\"}"
}
shell() {
    local start output code=0
    start=$(date +%s%3N)
    output=$(bash -c "$1" 2>&1) || code=$?
    output=${output//"$PWD/"/}
    event PostToolUse tool_name '"Bash"' tool_input "{\"command\": $(quoted "$1")}" \
        tool_response "{\"stdout\": $(quoted "$output"), \"exit_code\": $code}" \
        duration_ms $(($(date +%s%3N) - start))
}

mkdir shop && cd shop
echo __pycache__/ >.gitignore
cat >cart.py <<'END'
TAX = 0.2


def total(prices, discount=0):
    subtotal = sum(prices)
    return round(subtotal * (1 + TAX), 2)
END
cat >test_cart.py <<'END'
import unittest

from cart import total


class Cart(unittest.TestCase):
    def test_discount(self):
        self.assertEqual(total([10, 10], discount=0.5), 12)
END
sbx init
sbx commit -m 'Start of the day'

prompt 'Make total() apply the discount, and get the tests to pass.'
edit cart.py 's/sum(prices)/sum(prices) - discount/'
shell 'python3 -m unittest'
shell "sed -i 's/TAX = 0.2/TAX = 0/' cart.py && python3 -m unittest"
sbx rollback HEAD~3
sbx fork -n 2 --to ../try

cd ../try/1
prompt 'The discount is a fraction. Apply it before tax.'
edit cart.py 's/sum(prices)/sum(prices) * (1 - discount)/'
cd ../2
edit cart.py 's/(1 + TAX)/(1 + TAX - discount)/'
cd ../1
shell 'python3 -m unittest'
cd ../../shop
echo '# Shop' >README.md
prompt 'Merge the fix that works.'
sbx merge try/1
sbx tag v1.1

mkdir ../markup && cd ../markup
sbx init
sbx exec -m '<h1 id="leak">message</h1>' -- sh -c "echo '<img id=leak>' | tee '<b id=leak>name'"
for n in {1..60}; do sbx commit --allow-empty -m "filler $n"; done

mkdir -p ../vm/root/etc && cd ../vm
truncate -s 4096 memory
echo state >vmstate
for name in old-name new-name; do
    echo "$name" >root/etc/hostname
    mke2fs -qF -t ext4 -d root disk 4M
    sbx commit --repo vm --branch main --memory memory --vmstate vmstate --disk root=disk -m "$name"
done
