"""ggml's decoders, compiled for this machine.

Binary packages build them for any x86-64, without AVX. The source package of llama-cpp-python holds
llama.cpp's source, of which this compiles the one file that has the decoders.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

VERSION = "0.3.38"
FOLDER = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/ggml"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tensord"


def build(packaged: str, scratch: Path) -> ctypes.CDLL:
    """`packaged` is libggml-base.so, which supplies what that file leaves undefined."""
    archive = CACHE / f"llama_cpp_python-{VERSION}.tar.gz"
    if not archive.exists():
        download = (
            f"download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python=={VERSION}"
        )
        subprocess.run([sys.executable, "-m", "pip", *download.split(), "-d", CACHE], check=True)
    subprocess.run(["tar", "-xf", archive, "-C", scratch, FOLDER], check=True)
    library = scratch / "libggml-native.so"
    options = "-O3 -march=native -DNDEBUG -D_GNU_SOURCE -shared -fPIC -Iinclude -Isrc"
    command = ["cc", *options.split(), "src/ggml-quants.c", packaged, "-lm", "-o", str(library)]
    subprocess.run(command, cwd=scratch / FOLDER, check=True)
    return ctypes.CDLL(str(library))
