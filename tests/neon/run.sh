#!/usr/bin/env bash
# Builds the kernel tests for AArch64 and runs them under emulation.
# Needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../.."

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

flags=(-std=gnu11 -O2 -ftree-vectorize -I. -Itests/neon
    -Wall -Wextra -Wconversion -Wshadow -Wmissing-prototypes -Wvla -Werror)
aarch64-linux-gnu-gcc "${flags[@]}" -static -o "$scratch/test_kernels" \
    tests/unit/test_kernels.c kernels/{dtype,kernels,cpu/scalar,cpu/neon}.c

# The oldest 64-bit core, so that a newer instruction would show.
qemu-aarch64 -cpu cortex-a53 "$scratch/test_kernels" | tee "$scratch/log"
if ! grep -qx 'testing neon' "$scratch/log"; then
    echo "$0: the tests passed without using NEON" >&2
    exit 1
fi
