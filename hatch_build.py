"""Compiles the native CPU kernels into the wheel, or into the checkout for an editable install."""

import runpy
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

NATIVE = "kdjax/kernels/native"


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sources = Path(self.root, NATIVE)
        build = runpy.run_path(str(sources / "build.py"))["build"]
        self.scratch = tempfile.TemporaryDirectory()
        try:
            library = build(sources if version == "editable" else Path(self.scratch.name))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Building kdjax without its native CPU kernels: {error}")
            return
        if version != "editable":
            build_data["force_include"][str(library)] = f"{NATIVE}/{library.name}"
            # The library is loaded by ctypes, so it suits any Python on this platform. It links
            # to this machine's C++ runtime, so it cannot claim to suit every Linux.
            portable = ("manylinux", "musllinux")
            platform = next(tag for tag in platform_tags() if not tag.startswith(portable))
            build_data.update(tag=f"py3-none-{platform}", pure_python=False)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
