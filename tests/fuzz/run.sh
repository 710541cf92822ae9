#!/usr/bin/env bash
# usage: run.sh SECONDS [PARSER...]
# Fuzzes the parsers (all by default), at once, for that long. Needs clang, and in PYTHON an
# interpreter with the test requirements. What was learnt stays in build-fuzz/corpus.
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=$1
shift
build='build-fuzz'

CC=clang cmake -B $build --log-level=ERROR -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS='-O1 -gline-tables-only' \
    -DTENSORD_TESTS=ON -DTENSORD_CUDA=OFF --no-warn-unused-cli \
    -DTENSORD_SANITIZE=fuzzer-no-link,address,undefined >/dev/null
cmake --build $build --parallel "$(nproc)" --target fuzzers >$build/build.log ||
    { cat $build/build.log; exit 1; }

parsers=("$@")
if ((!${#parsers[@]})); then
    for program in "$build"/tests/fuzz/fuzz_*; do
        parsers+=("${program##*/fuzz_}")
    done
fi
# Each seeds_*.py writes DIRECTORY/<parser>/<seed files>.
for script in tests/fuzz/seeds_*.py; do
    PYTHONPATH=tests "${PYTHON:-python3}" "$script" $build/corpus
done

pids=()
for parser in "${parsers[@]}"; do
    "$build/tests/fuzz/fuzz_$parser" "$build/corpus/$parser" -seed=1 -max_total_time="$seconds" \
        -max_len=16384 -timeout=60 -malloc_limit_mb=256 -rss_limit_mb=4096 \
        -artifact_prefix="$build/$parser-" >"$build/$parser.log" 2>&1 &
    pids+=($!)
done
failed=0
for i in "${!parsers[@]}"; do
    if wait "${pids[i]}"; then
        echo "fuzzed ${parsers[i]}: $(tail -n 1 "$build/${parsers[i]}.log")"
    else
        tail -n 60 "$build/${parsers[i]}.log"
        failed=1
    fi
done
exit $failed
