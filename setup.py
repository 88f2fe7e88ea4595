"""Builds the two extension modules through ninja, with pybind11 and no torch headers.

fastlm._cpu is always built. fastlm._cuda is built when nvcc is found; if that fails, Triton serves the GPU.
FASTLM_BUILD=cpu or FASTLM_BUILD=cuda builds one alone, and then a failure is an error.
FASTLM_CUDA_ARCHS=90 narrows the GPU targets (default: 80,90, with PTX for later cards).
"""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
CXX = shlex.split(os.environ.get("CXX", "c++"))
CXX_FLAGS = ["-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", f"-I{CSRC}"]
CXX_FLAGS += shlex.split(os.environ.get("CXXFLAGS", ""))

# The kernels write out each fused multiply-add, so that no result depends on what the compiler would fuse.
KERNEL_FLAGS = ["-fopenmp-simd", "-ffp-contract=off", "-fno-math-errno"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
AVX512_BF16 = [*AVX512, "-mavx512bf16"]
AMX = [*AVX512_BF16, "-mamx-tile", "-mamx-bf16", "-D__AMX_BF16__=1"]  # clang 14 spells the macro otherwise
X86_SETS = {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": AVX512_BF16, "amx": AMX}

Objects = dict[str, tuple[Path, list[str]]]  # object file -> its source and compiler command


def dlpack_folder() -> Path:
    """The folder of dlpack.h, from whichever of two wheels is installed."""
    for package, folder in (("tvm_ffi", "include/dlpack"), ("torch", "include/ATen")):
        spec = importlib.util.find_spec(package)
        if spec and spec.origin:
            return Path(spec.origin).parent / folder
    raise CompileError("dlpack.h was not found: install apache-tvm-ffi or torch")


def binding_command() -> list[str]:
    """The compiler command for a module.cpp, the only kind of file that sees Python."""
    command = [*CXX, *CXX_FLAGS, "-O2", "-isystem", pybind11.get_include()]
    return [*command, "-isystem", sysconfig.get_path("include"), "-idirafter", str(dlpack_folder())]


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin")


def instruction_sets() -> dict[str, list[str]]:
    """Those of the compiler's target, which need not be this machine, with their flags."""
    if not shutil.which(CXX[0]):
        raise CompileError(f"{CXX[0]} was not found; expected a C++20 compiler there, or named by CXX")
    target = subprocess.check_output([*CXX, *CXX_FLAGS, "-dumpmachine"], text=True)
    return {"baseline": [], **(X86_SETS if target.startswith("x86_64") else {})}


def cpu_recipe() -> tuple[Objects, list[str]]:
    """Every kernel source is compiled once for each instruction set, into a namespace of that name."""
    module = CSRC / "cpu/module.cpp"
    objects = {"module.o": (module, binding_command())}
    for name, flags in instruction_sets().items():
        command = [*CXX, *CXX_FLAGS, *KERNEL_FLAGS, *flags, f"-DFASTLM_ISA={name}"]
        for source in sorted(set(CSRC.glob("cpu/*.cpp")) - {module}):
            objects[f"{source.stem}.{name}.o"] = (source, command)
    # libgomp goes by the name of torch's copy. Named before the objects, it could be dropped as unused.
    return objects, [*CXX, *CXX_FLAGS, "-shared", "-Wl,--no-as-needed", "-l:libgomp.so.1"]


def cuda_recipe() -> tuple[Objects, list[str]]:
    nvcc = find_nvcc()
    if nvcc is None:
        raise CompileError("nvcc was not found on PATH or under CUDA_HOME")
    architectures = os.environ.get("FASTLM_CUDA_ARCHS", "80,90").split(",")
    # Hopper's own instructions need the target 90a, whose PTX no later card can run.
    exact = ["90a" if number == "90" else number for number in architectures]
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in exact]
    targets.append(f"-gencode=arch=compute_{architectures[-1]},code=compute_{architectures[-1]}")
    command = [nvcc, "-std=c++20", "-O3", "--expt-relaxed-constexpr", f"-I{CSRC}", *targets]
    command += ["-Xcompiler=-fPIC,-fvisibility=hidden", *shlex.split(os.environ.get("NVCCFLAGS", ""))]
    objects = {f"{source.stem}.o": (source, command) for source in sorted(CSRC.glob("cuda/*.cu"))}
    objects["module.o"] = (CSRC / "cuda/module.cpp", binding_command())
    return objects, [nvcc, "-shared", "-cudart=static", *targets]


def ninja_file(objects: Objects, link: list[str]) -> str:
    lines = ["rule compile", "  command = $run -MD -MF $out.d -c $in -o $out", "  depfile = $out.d"]
    lines += ["  deps = gcc", "rule link", "  command = $run $in -o $out"]
    for name, (source, command) in objects.items():
        path = str(source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        lines += [f"build {name}: compile {path}", f"  run = {shlex.join(command).replace('$', '$$')}"]
    lines += [f"build module.so: link {' '.join(objects)}", f"  run = {shlex.join(link)}", ""]
    return "\n".join(lines)


def build_with_ninja(name: str, objects: Objects, link: list[str]) -> Path:
    """Brings build/<name> up to date, and returns the linked file."""
    folder = ROOT / "build" / f"{name}.{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text(ninja_file(objects, link))
    if subprocess.run([sys.executable, "-m", "ninja", "-C", folder], check=False).returncode:
        raise CompileError(f"{name} did not compile")
    return folder / "module.so"


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        recipe = cuda_recipe if extension.name == "fastlm._cuda" else cpu_recipe
        built = build_with_ninja(extension.name, *recipe())
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # writing over a loaded module would crash the process that has it
        shutil.copy(built, target)


def extensions() -> list[Extension]:
    if only := os.environ.get("FASTLM_BUILD"):
        if only not in ("cpu", "cuda"):
            raise SystemExit(f"FASTLM_BUILD is {only!r}; expected 'cpu' or 'cuda'")
        return [Extension(f"fastlm._{only}", [])]
    optional = [Extension("fastlm._cuda", [], optional=True)] if find_nvcc() else []
    return [Extension("fastlm._cpu", []), *optional]


if __name__ == "__main__":
    setup(ext_modules=extensions(), cmdclass={"build_ext": NinjaBuild})
