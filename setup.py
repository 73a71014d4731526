"""Builds the compiled core: the engine, in C, and one extension for each .pyx file."""

import multiprocessing
import os
import runpy
import shlex
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCE_ROOTS = {"aiocoll": Path(), "aiocoll_transports": Path("transports")}
ENGINE = Path("transports/aiocoll_transports/engine")
ENGINE_HEADERS = sorted(map(str, ENGINE.rglob("*.h")))
# Contracting a multiply and an add would make results depend on the processor.
COMPILE_FLAGS = [
    "-O2",
    "-g0",
    "-ffp-contract=off",
    "-fno-plt",
    *shlex.split(os.environ.get("AIOCOLL_CFLAGS", "")),
]
JOBS = len(os.sched_getaffinity(0))
# Workers that are started in any other way would run this file again.
multiprocessing.set_start_method("fork", force=True)


def extension(root: Path, source: Path) -> Extension:
    return Extension(
        ".".join(source.relative_to(root).with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include(), str(ENGINE)],
        depends=ENGINE_HEADERS,
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=COMPILE_FLAGS,
    )


class BuildWithEngine(build_ext):
    """Links each extension with the parts of the engine that it uses. The engine has no global state."""

    def build_extensions(self) -> None:
        sources = sorted(map(str, ENGINE.rglob("*.c")))
        archive = self.compiler.library_filename("engine", output_dir=self.build_temp)
        newest = max(map(os.path.getmtime, sources + ENGINE_HEADERS))
        if self.force or not os.path.exists(archive) or os.path.getmtime(archive) < newest:
            flags = [*COMPILE_FLAGS, "-std=gnu11", "-fvisibility=hidden", "-pthread"]
            objects = self.compiler.compile(
                sources, self.build_temp, include_dirs=[str(ENGINE)], extra_postargs=flags
            )
            Path(archive).unlink(missing_ok=True)
            self.compiler.create_static_lib(objects, "engine", self.build_temp)
        for each in self.extensions:
            each.extra_objects, each.extra_link_args = [archive], ["-pthread"]
            each.depends.append(archive)
        super().build_extensions()


runpy.run_path("tools/blocking_stub.py", run_name="__main__")
setup(
    packages=find_packages(include=["aiocoll", "aiocoll.*", "pytest_aiocoll"]) + find_packages("transports"),
    ext_modules=cythonize(
        [
            extension(root, source)
            for package, root in SOURCE_ROOTS.items()
            for source in sorted((root / package).rglob("*.pyx"))
        ],
        build_dir="build/cython",
        nthreads=JOBS,
        include_path=["transports"],
        compiler_directives={"language_level": 3, "auto_pickle": False, "cdivision": True},
    ),
    cmdclass={"build_ext": BuildWithEngine},
    options={"build_ext": {"parallel": JOBS}},
)
