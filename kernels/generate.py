#!/usr/bin/env python3
"""Compiles CUDA sources to the PTX that is committed beside them.

With no argument, kernels/device/*.cu become kernels/ptx/*.ptx. Given other folders or .cu files, each
NAME.cu becomes NAME.ptx in its own folder. The output is PTX 7.8 for sm_70, or PTX 8.2 for sm_90 where NAME
contains "multimem" or "sm90".

It needs NVRTC 12.4 and no GPU: pip install nvidia-cuda-nvrtc-cu12==12.4.127, or name the library in
SYMGPU_NVRTC_LIBRARY. The version is pinned so that the output is reproducible.
"""

import argparse
import ctypes
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CRATE = Path(__file__).resolve().parent
NVRTC_VERSION = (12, 4)


class GenerateError(Exception):
    """A failure to report without a traceback."""


class Nvrtc:
    """The pinned compiler."""

    def __init__(self) -> None:
        wheels = (Path(folder, "nvidia/cuda_nvrtc/lib/libnvrtc.so.12") for folder in sys.path)
        path = os.environ.get("SYMGPU_NVRTC_LIBRARY") or next((str(w) for w in wheels if w.exists()), "libnvrtc.so.12")
        advice = "pip install nvidia-cuda-nvrtc-cu12==12.4.127, or set SYMGPU_NVRTC_LIBRARY"
        try:
            # NVRTC opens its built-ins by name, and a wheel's folder is not on the loader's path.
            for builtins in Path(path).parent.glob("libnvrtc-builtins.so.12.4"):
                ctypes.CDLL(str(builtins.resolve()))
            self.library = ctypes.CDLL(path)
        except OSError as error:
            raise GenerateError(f"cannot load NVRTC ({error}): {advice}") from error
        major, minor = ctypes.c_int(), ctypes.c_int()
        self.library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        if (major.value, minor.value) != NVRTC_VERSION:
            raise GenerateError(f"{path} is NVRTC {major.value}.{minor.value}: {advice}")

    def compile(self, source: Path, *, to_cubin: bool) -> str:
        """Returns the PTX. Only assembling it to a cubin shows that the target has every instruction."""
        target, version = (90, "8.2") if re.search("multimem|sm90", source.stem) else (70, "7.8")
        options = [
            f"--gpu-architecture={'sm' if to_cubin else 'compute'}_{target}",
            "--std=c++17",
            f"-I{CRATE / 'include'}",
            f"-I{source.parent}",
        ]
        program = ctypes.c_void_p()
        self.library.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
        try:
            array = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
            failed = self.library.nvrtcCompileProgram(program, len(options), array)
            log = self._text(program, "ProgramLog").strip()
            if failed or "warning" in log:
                raise GenerateError(f"{source} does not compile cleanly:\n{log}")
            # NVRTC writes its own version, which older drivers refuse. CI assembles the result with the oldest ptxas.
            return re.sub(r"(?m)^\.version .*$", f".version {version}", tidied(self._text(program, "PTX")))
        finally:
            self.library.nvrtcDestroyProgram(ctypes.byref(program))

    def _text(self, program: ctypes.c_void_p, part: str) -> str:
        size = ctypes.c_size_t()
        self.library[f"nvrtcGet{part}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        self.library[f"nvrtcGet{part}"](program, text)
        return text.value.decode()


def tidied(ptx: str) -> str:
    """Drops what only costs time to load: blank space, markers, and NVRTC's variable for every constexpr."""
    # This hint needs PTX 8.3. Old assemblers ignore it, and new ones refuse it under an older version.
    ptx = re.sub(r'\.pragma "used_bytes_mask \w+";', "", ptx).replace(" \t", " ")
    constant = re.compile(r"^\.global \.align \d+ \.\w+ (_ZN\w*symgpu\w+)\b.*;\n", re.MULTILINE)
    used = constant.sub(lambda match: match[0] if ptx.count(match[1]) > 1 else "", ptx)
    # NVRTC numbers calls across all that a process compiles, so these comments would depend on the other files.
    used = re.sub(r" // callseq [\d, ]+$", "", used, flags=re.MULTILINE)
    noise = ("", "// begin inline asm", "// end inline asm")
    return "".join(f"{line}\n" for line in used.splitlines() if line.strip() not in noise)


def compacted(ptx: str) -> str:
    """Drops indentation and shortens names. Every program holds the library's PTX, which is read by no person."""
    ptx = re.sub(r"(?m)^\s+|\b\w+(?=_param_\d)", "", ptx)
    return ptx.replace(", ", ",").replace("$L__BB", "$").replace("%rd", "%d").replace("%rs", "%h").replace("  ", " ")


def output_of(source: Path) -> Path:
    """Where the PTX of a source file belongs."""
    folder = CRATE / "ptx" if source.parent == CRATE / "device" else source.parent
    return folder / f"{source.stem}.ptx"


def committed_sources() -> list[Path]:
    """Every source in the repository that has PTX. The others are compiled at run time, or by a build script."""
    names = subprocess.check_output(["git", "ls-files", "*.cu"], cwd=CRATE.parent, text=True).splitlines()
    return [source for name in names if output_of(source := CRATE.parent / name).exists()]


def process(nvrtc: Nvrtc, source: Path, *, check: bool) -> str | None:
    """Writes or checks one file's PTX, and returns what is wrong with it."""
    try:
        ptx = nvrtc.compile(source, to_cubin=check)
    except (GenerateError, OSError) as error:
        return str(error)
    output = output_of(source)
    if output.parent == CRATE / "ptx":
        ptx = compacted(ptx)
    if output.exists() and output.read_text() == ptx:
        return None
    if check:
        return f"{output} is out of date: run kernels/generate.py {source}"
    output.write_text(ptx)
    print(f"wrote {output} ({len(ptx)} bytes)")
    return None


def main() -> int:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path, default=[CRATE / "device"], help="folders or .cu files")
    parser.add_argument("--check", action="store_true", help="write nothing; fail on a difference; compile to a cubin")
    parser.add_argument("--all", action="store_true", help="take every source in the repository that has PTX")
    arguments = parser.parse_args()
    paths = committed_sources() if arguments.all else [path.resolve() for path in arguments.paths]
    sources = [source for path in paths for source in (sorted(path.glob("*.cu")) if path.is_dir() else [path])]
    try:
        nvrtc = Nvrtc()
    except GenerateError as error:
        print(error, file=sys.stderr)
        return 1
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        problems = [p for p in pool.map(lambda source: process(nvrtc, source, check=arguments.check), sources) if p]
    for ptx in sorted((CRATE / "ptx").glob("*.ptx")):
        if not (CRATE / "device" / f"{ptx.stem}.cu").exists():
            problems.append(f"{ptx} has no source: delete it")
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
