"""A Metal export as a Swift package.

The shaders are a resource, and are compiled when the class is made. A package cannot pass flags to
Metal's compiler, which defaults to fast maths; and `swift build` does not always run it at all.
They lie in a copied folder, since Xcode would compile a `.metal` file that is a resource by itself.
"""

import re
from importlib import resources

import numpy as np

from tilewise.tools.export.host import swift_comment
from tilewise.tools.export.result import Export
from tilewise.tools.export.swift.filter_class import FilterClass, table_file
from tilewise.tools.export.swift.syntax import type_name

_TAKEN = frozenset(
    """accelerate any array charts collection combine corefoundation coregraphics coreimage darwin
    dictionary dispatch error float float16 int8 int16 int32 int64 io metalkit network objectivec
    observation optional os package parameters photos protocol range result sequence set simd
    spatial swift swiftui system task testing type uikit uint16 uint32 uint64 vision void""".split()
)
"""Types and modules that a class, or its module, must not hide."""
_MANIFEST = """// swift-tools-version: 5.7
import PackageDescription

let package = Package(
    name: "{0}",
    platforms: [.iOS(.v14), .macOS(.v11)],
    products: [.library(name: "{0}", targets: ["{0}"])],
    targets: [.target(name: "{0}", resources: [.copy("Shaders")])]
)
"""


def _class_name(exported: Export, support: str) -> str:
    name = type_name(exported.name)
    code = re.sub(r'//.*|"(\\.|[^"\\\n])*"', "", support)
    return name + "Filter" * bool(name.lower() in _TAKEN or re.search(rf"\b{name}\b", code))


def files_of(exported: Export) -> dict[str, bytes]:
    support = resources.files(__package__).joinpath("Support.swift").read_text("utf-8")
    name = _class_name(exported, support)
    folder, filter_class = f"Sources/{name}", FilterClass(exported, name)
    texts = {
        "Package.swift": _MANIFEST.format(name),
        f"{folder}/{name}.swift": filter_class.source(),
        f"{folder}/{name}+Support.swift": support.replace("__CLASS__", name),
        f"{folder}/Shaders/{name}.metal": exported.source.removesuffix(swift_comment(exported)),
    }
    files = {path: text.encode() for path, text in texts.items()}
    for each in filter_class.tables:
        values = np.asarray(each.contents, each.dtype)
        files[f"{folder}/Shaders/{table_file(name, each)}"] = values.tobytes()
    return files
