#!/usr/bin/env bash
# Builds the kernel tests for AArch64 and runs them under emulation.
# Needs cmake, gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../.."

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

cmake -S tests/neon -B "$scratch" -DCMAKE_BUILD_TYPE=RelWithDebInfo -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc >/dev/null
cmake --build "$scratch" --parallel "$(nproc)" >/dev/null

for program in "$scratch"/test_*; do
    # The oldest 64-bit core, so that a newer instruction would show.
    qemu-aarch64 -cpu cortex-a53 "$program" | tee "$scratch/log"
    if ! grep -qx 'testing neon' "$scratch/log"; then
        echo "$0: ${program##*/} passed without using NEON" >&2
        exit 1
    fi
done
