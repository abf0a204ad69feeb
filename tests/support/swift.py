"""Builds and runs Swift against the recording stand-ins for Apple's frameworks."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.support import installed

_STAND_INS = Path(__file__).parent / "swift_stand_ins"
_MODULES = "Metal", "CoreVideo", "MetalKit", "AVFoundation"


class Toolchain:
    """Works in one folder, which is all of the disk that its commands can see."""

    def __init__(self, folder):
        self.folder = folder
        self._runner = Path(os.environ.get("TILEWISE_SWIFT", "/opt/tilewise-swift")) / "run"
        if not self._runner.exists():
            installed.missing("Swift: run .ci/install-swift")
        modules = shutil.copytree(_STAND_INS, folder / "stand_ins")
        for name in _MODULES:
            stem = modules / name
            outputs = "-emit-module-path", f"{stem}.swiftmodule", "-c", "-o", f"{stem}.o"
            source = "-module-name", name, "-parse-as-library", f"{stem}.swift"
            self.run("swiftc", "-I", modules, *source, *outputs)
        self._modules, self._objects = modules, [modules / f"{name}.o" for name in _MODULES]

    def run(self, *command):
        done = subprocess.run(
            [self._runner, *command], cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[:4000]}"
        return done.stdout

    def _events_of(self, program):
        return [json.loads(line) for line in self.run(program).splitlines()]

    def events_of_files(self, sources):
        """Builds the files as one Swift 6 module, with no warning, and gives what it records."""
        flags = "-wmo", "-swift-version", "6", "-warnings-as-errors", "-I", self._modules
        self.run("swiftc", *flags, *sources, *self._objects, "-o", "program")
        return self._events_of("./program")

    def events_of_package(self, package, program):
        flags = ["-Xswiftc", f"-I{self._modules}"]
        flags += (word for each in self._objects for word in ("-Xlinker", each))
        self.run("swift-build", "--package-path", package, "-debug-info-format", "none", *flags)
        return self._events_of(f"{package}/.build/debug/{program}")
