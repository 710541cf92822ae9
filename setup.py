"""Builds the Python package's library with nothing but a C compiler, and with nvcc if that works.

The library is loaded by ctypes, so one wheel serves every Python on its platform.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

NATIVE = "core/client/native"
MACHINE = {"AMD64": "x86_64", "arm64": "aarch64"}.get(platform.machine(), platform.machine())
CC = shlex.split(os.environ.get("CC", "cc"))


def run(*command: object) -> str:
    words = list(map(str, command))
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompileError(f"cannot run {words[0]}: {error.strerror}") from None
    if done.returncode:
        raise CompileError(f"{shlex.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def listed(*keys: str) -> Iterator[tuple[list[str], list[str]]]:
    """The files and the flags of each line of kernels/sources.txt that has one of these keys."""
    for line in Path("kernels/sources.txt").read_text().splitlines():
        key, *words = line.split() or [""]
        if key in keys:
            yield [f"kernels/{w}" for w in words if w[0] != "-"], [w for w in words if w[0] == "-"]


def flags_of(compiler: str) -> list[str]:
    return [flag for _, flags in listed(compiler) for flag in flags]


def compile_c(folder: Path, source: str, *flags: str) -> Path:
    made = folder / (source.replace("/", "-") + ".o")
    common = ["-std=gnu11", "-D_GNU_SOURCE", "-DNDEBUG", "-I.", "-fPIC", "-fvisibility=hidden"]
    theirs = shlex.split(os.environ.get("CFLAGS", ""))  # first, so that ours decide the arithmetic
    run(*CC, *theirs, *common, *flags_of("cc"), *flags, "-c", source, "-o", made)
    return made


def link(library: Path, *inputs: object) -> None:
    run(*CC, "-shared", *shlex.split(os.environ.get("LDFLAGS", "")), *inputs, "-lm", "-o", library)


def find_nvcc() -> Path | None:
    if os.environ.get("TENSORD_CUDA", "").upper() in ("OFF", "0"):
        return None
    usual = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")
    found = os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which(usual)
    return Path(shutil.which(found) or found) if found else None


def architectures(nvcc: Path) -> list[int]:
    """Code for the first GPU of a generation runs on the rest of it."""
    if chosen := re.findall(r"\d+", os.environ.get("TENSORD_CUDA_ARCHITECTURES", "")):
        return sorted(map(int, chosen))
    known = sorted(map(int, re.findall(r"\d+", run(nvcc, "--list-gpu-code"))), reverse=True)
    if not known:
        raise CompileError(f"{nvcc} --list-gpu-code lists nothing")
    return sorted({number // 10: number for number in known}.values())


def compile_cuda(folder: Path, nvcc: Path) -> list[object]:
    """What to link. The static runtime looks for the driver only when it is first called."""
    numbers, made = architectures(nvcc), folder / "launch.o"
    ptx = f"compute_{numbers[0]}"  # which is kept, for GPUs newer than nvcc
    gpus = [f"-arch={ptx}", f"-code={','.join(f'sm_{number}' for number in numbers)},{ptx}"]
    run(nvcc, *flags_of("nvcc"), *gpus, "-I.", "-c", f"{NATIVE}/launch.cu", "-o", made)
    root = nvcc.resolve().parent.parent
    places = [f"-L{place}" for place in (root / "lib64", root / "lib", *root.glob("targets/*/lib"))]
    libraries = ["-lcudart_static", "-pthread", "-ldl", "-lrt"]
    return [made, *places, *libraries, "-Wl,--exclude-libs,ALL,--no-undefined"]


def build_library(library: Path, folder: Path) -> None:
    if not shutil.which(CC[0]):
        raise CompileError(f"there is no {CC[0]}; install a C compiler, or name one in CC")
    units = [(file, *flags) for files, flags in listed("any", MACHINE) for file in files]
    nvcc = find_nvcc()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cuda = pool.submit(compile_cuda, folder, nvcc) if nvcc else None
        objects = list(
            pool.map(lambda unit: compile_c(folder, *unit), [*units, (f"{NATIVE}/part.c",)])
        )
    if cuda:
        try:
            return link(library, *objects, *cuda.result())
        except CompileError as error:
            print(f"Building without CUDA, because {error}", file=sys.stderr)
    link(library, *objects, compile_c(folder, f"{NATIVE}/absent.c"))


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", os.sep) + ".so"

    def build_extension(self, ext: Extension) -> None:
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            build_library(library, Path(folder))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=re.findall(r"project\(tensord VERSION (\S+)", Path("CMakeLists.txt").read_text())[0],
    ext_modules=[Extension("tensord.libtensord", [])],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
    options={"build": {"build_base": "build-pip"}},  # build/ is CMake's
)
