#!/usr/bin/env bash
# Runs nvcc, and fails where ptxas has serialised wgmma instructions, which it reports only as a note.
output=$("$@" 2>&1)
status=$?
[[ -z $output ]] || echo "$output" >&2
[[ $output != *wgmma*serialized* ]] || exit 1
exit "$status"
