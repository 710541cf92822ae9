#!/usr/bin/env bash
# Builds and runs the GPU parity-and-speed program, with only CMake, a C compiler and nvcc.
# Usage: tests/cuda/parity.sh [GPU [KIB]]
set -euo pipefail
cd "$(dirname "$0")/../.."

cmake -S tests/cuda -B build-parity
cmake --build build-parity --parallel "$(nproc)"
exec build-parity/cuda_parity "$@"
