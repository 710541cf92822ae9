#!/usr/bin/env bash
# Packs the programs, tests and benchmarks for a GPU machine that has no package registry.
# The archive has the layout of a checkout, so that the tests and the client find their files.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")

usage() {
    cat >&2 <<'TEXT'
usage: ./run bundle [OPTION...] OUT.tar.gz
  --build DIR           build in DIR, which may be an existing build; default: build-bundle
  --architectures LIST  compile for these GPUs, such as "86;90"; default: those of DIR, or all
  --python VERSION      the version of Python on the GPU machine; default: 3.12

On the GPU machine: tar xf OUT.tar.gz && tensord-bundle/report
TEXT
    exit 2
}

fail() {
    echo "bundle: $*" >&2
    exit 1
}

build=$root/build-bundle options=() python_version=3.12
while (($# > 1)); do
    case $1 in
    --build) build=$(realpath -m "$2") ;;
    --architectures) options+=("-DTENSORD_CUDA_ARCHITECTURES=$2") ;;
    --python) python_version=$2 ;;
    *) usage ;;
    esac
    shift 2
done
[[ $# == 1 && $1 != -* ]] || usage
out=$1

most_bytes=$((40 << 20))
cache=${XDG_CACHE_HOME:-$HOME/.cache}/tensord
python=${PYTHON:-$cache/venv/bin/python}
libggml=${TD_LIBGGML:-$cache/ggml/lib/libggml-base.so}
targets=(tensord cuda_parity td_client td_client_double)
needing_only_glibc=(core/client/libtensord.so tests/cuda/{cuda_parity,libtd_client_double.so})

[[ -e $libggml ]] || fail "the tests need libggml; install micromamba, or set TD_LIBGGML"
nginx=$(PATH=$PATH:/usr/sbin command -v nginx) || fail "nginx is missing; install nginx-light"
command -v patchelf >/dev/null || fail "patchelf is missing; install it"

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
bundle=$stage/tensord-bundle

compile() {
    if ((${#options[@]})) || ! grep -qsx TENSORD_TESTS:BOOL=ON "$build/CMakeCache.txt"; then
        cmake -S "$root" -B "$build" --log-level=WARNING -DTENSORD_TESTS=ON "${options[@]}"
    fi
    [[ $(sed -n 's/^CMAKE_HOME_DIRECTORY:INTERNAL=//p' "$build/CMakeCache.txt") -ef $root ]] ||
        fail "$build is the build of another checkout; name another directory"
    cmake --build "$build" --parallel "$(nproc)" --target "${targets[@]}"
}

# glibc belongs with the other machine's loader and GPU driver, so it stays behind.
libraries_of() {
    ldd "$1" | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|resolv)\.so/ { print $3 }'
}

add_file() {
    install -D "$1" "$bundle/$2"
    strip --strip-debug "$bundle/$2"
}

# An RPATH also applies to the libraries' own libraries. LD_LIBRARY_PATH would reach Python too.
add_program() {
    local library way
    add_file "$1" "$2"
    for library in $(libraries_of "$1"); do
        cp --dereference "$library" "$bundle/lib/"
    done
    way=$(realpath --relative-to="$(dirname "$bundle/$2")" "$bundle/lib")
    patchelf --force-rpath --set-rpath "\$ORIGIN/$way" "$bundle/$2"
}

add_packages() {
    local glibc platforms=(--platform "manylinux2014_$(uname -m)")
    for glibc in {17..36}; do
        platforms+=(--platform "manylinux_2_${glibc}_$(uname -m)")
    done
    "$python" -m pip install --quiet --disable-pip-version-check --root-user-action=ignore \
        --no-deps --no-compile --only-binary=:all: --python-version "$python_version" \
        "${platforms[@]}" --target "$bundle/site" --requirement "$root/tests/cuda/bundle.txt"
}

echo "bundle: building in $build" >&2
compile >/dev/null
grep -q -F libcuda.so.1 "$build/tensord" ||
    fail "$build has no CUDA code; install nvcc, and do not set TENSORD_CUDA=OFF"

mkdir -p "$bundle/lib"
for file in "${needing_only_glibc[@]}"; do
    add_file "$build/$file" "build/$file"
done
add_program "$build/tensord" build/tensord
add_program "$nginx" bin/nginx
install -D "$libggml" "$bundle/ggml/libggml-base.so"
add_packages
tar -C "$root" -c --exclude=__pycache__ --exclude=libtensord.so pyproject.toml core/client/tensord \
    tests/{bench,e2e,golden,support} tests/cuda/report.py | tar -C "$bundle" -x
ln -s tests/cuda/report.py "$bundle/report"
commit=$(git -C "$root" describe --always --dirty --exclude='*' 2>/dev/null) || commit=unknown
echo "commit $commit, with packages for Python $python_version" >"$bundle/VERSION"

tar -C "$stage" -czf "$stage/archive" --owner=0 --group=0 tensord-bundle
bytes=$(stat -c %s "$stage/archive")
((bytes < most_bytes)) ||
    fail "it takes $((bytes >> 20)) MiB, and the limit is $((most_bytes >> 20)); name fewer --architectures"
mv "$stage/archive" "$out"
echo "bundle: wrote $out, $((bytes >> 20)) MiB, at commit $commit" >&2
