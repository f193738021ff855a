"""Runs in a sandbox: holds that many MiB of objects, and answers questions through two pipes."""

import os
import random
import sys
import threading
import time
from pathlib import Path

ASK, SAY = Path("/dev/shm/ask"), Path("/dev/shm/say")
BYTES_OF_AN_ORDER = 400
longest_gap = 0.0


def order(number: int) -> dict[str, object]:
    return {"customer": f"customer-{number}", "cents": random.getrandbits(20), "items": [number]}


def watch_the_clock() -> None:
    global longest_gap
    while True:
        before = time.time()
        time.sleep(0.002)
        longest_gap = max(longest_gap, time.time() - before)


orders = [order(number) for number in range((int(sys.argv[1]) << 20) // BYTES_OF_AN_ORDER)]
threading.Thread(target=watch_the_clock, daemon=True).start()
os.mkfifo(ASK)
os.mkfifo(SAY)
while True:
    if ASK.read_text().strip() == "work":
        for changed in random.sample(range(len(orders)), 1000):
            orders[changed]["cents"] = random.getrandbits(20)
        orders.extend(order(number) for number in range(1000))
    SAY.write_text(f"{longest_gap} {len(orders)}")
    longest_gap = 0.0
