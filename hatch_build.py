"""Compiles the native codec when a wheel is built. Without a compiler the wheel is pure Python."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags


class NativeCodec(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # The package cannot be imported, since its dependencies are not installed yet.
        build = runpy.run_path(str(Path(self.root, "edge_pulse/codec/c/build.py")))
        try:
            libraries = build["compile_all"]()
        except build["BuildError"] as error:
            self.app.display_warning(f"edge-pulse will use its slower NumPy codec: {error}")
            return
        build_data["artifacts"] += [path.relative_to(self.root).as_posix() for path in libraries]
        build_data["pure_python"] = False
        # ctypes loads the libraries, so one wheel serves every Python version. Nothing here checks
        # the promises of a manylinux or musllinux tag.
        platform = next(tag for tag in platform_tags() if not tag.startswith(("many", "musl")))
        build_data["tag"] = f"py3-none-{platform}"
