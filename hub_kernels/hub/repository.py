"""Writes this package's ops as a repository that the `kernels` library loads."""

import base64
import hashlib
import json
import os
from pathlib import Path

from ...configuration.export import flat_name, flatten_sources

NAME = "fleetlm-kernels"
VERSION = 1  # Raise it when an exported signature changes.
BACKENDS = ("cuda", "cpu")
EXPORTS = {
    "hub_kernels.hub.stock": ("experts_forward",),
    "hub_kernels.experts.op": ("routed_experts",),
    "hub_kernels.attention.op": ("attention",),
    "hub_kernels.attention.ranges": ("KeyRanges",),
    "hub_kernels.norm.op": ("rms_norm",),
    "hub_kernels.operands": ("Activation", "ExpertWeights", "Norm", "SharedExpert", "Sinks", "Weight"),
}


def _sources() -> dict[str, bytes]:
    sources = {name: text for module in EXPORTS for name, text in flatten_sources(module).items()}
    imports = (f"from .{flat_name(module)} import {', '.join(names)}\n" for module, names in EXPORTS.items())
    sources["__init__.py"] = "from . import layers\n" + "".join(imports)
    sources["layers.py"] = f"from .{flat_name('hub_kernels.hub.stock')} import Experts\n"
    return {name: text.encode() for name, text in sorted(sources.items())}


def build_kernel_repository(folder: str | os.PathLike[str]) -> None:
    """Fills the new or empty `folder`. To publish it, upload it to the branch `v1` of a kernel repository."""
    folder = Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder.")
    sources = _sources()
    digests = {name: base64.b64encode(hashlib.sha256(data).digest()).decode() for name, data in sources.items()}
    # `kernels` imports a build under its id, so different sources need different ids.
    build = hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:12]
    for backend in BACKENDS:
        variant = folder / "build" / f"torch-{backend}"
        variant.mkdir(parents=True)
        for name, data in sources.items():
            (variant / name).write_bytes(data)
        metadata = {
            "name": NAME,
            "id": f"_{NAME.replace('-', '_')}_{backend}_{build}",
            "version": VERSION,
            "license": "Apache-2.0",
            "python-depends": [],
            "backend": {"type": backend},
            "digest": {"algorithm": "sha256", "files": digests},
        }
        (variant / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n", encoding="utf-8")
