#!/usr/bin/env bash
# What is left of work.sh's sandbox when the lab starts again.
source "$(dirname "$0")/lib.sh"
cd box
has "$(sbx vm list)" crashed
same "$(sbx cat HEAD:/app/last)" kept
sbx vm resume
clock_is_right box
same "$(look box 'cat /app/last')" kept
same "$(visits box)" 6
work box 'echo again >/app/last'
sbx verify
sbx serve --stop --all
