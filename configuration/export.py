"""Writes a family's code flat beside its weights, so that the folder loads without this package.

Transformers' remote-code loader follows only `from .sibling import name`. Each file is therefore
named from its path (`modeling/layers/cache.py` becomes `modeling_layers_cache.py`), and its
relative imports are rewritten to match.
"""

import hashlib
import os
import re
from pathlib import Path

RELATIVE_IMPORT = re.compile(r"^(?P<indent>[ \t]*)from (?P<dots>\.+)(?P<module>[\w.]+) import", re.MULTILINE)
IS_FLAT_COPY = __name__.endswith("configuration_export")


def flat_name(module: str) -> str:
    """The exported name of a module, given as its dotted path inside the package."""
    return module.replace(".", "_")


def flatten_sources(entry: str) -> dict[str, str]:
    """The rewritten source of `entry` and of all it imports, by file name."""
    root = Path(__file__).parent.parent
    sources: dict[str, str] = {}
    pending = [entry]
    while pending:
        module = pending.pop()
        if f"{flat_name(module)}.py" in sources:
            continue
        parts = module.split(".")

        def rewrite(match: re.Match[str], parts: list[str] = parts) -> str:
            imported = ".".join([*parts[: -len(match["dots"])], match["module"]])
            pending.append(imported)
            return f"{match['indent']}from .{flat_name(imported)} import"

        source = root.joinpath(*parts).with_suffix(".py").read_text(encoding="utf-8")
        sources[f"{flat_name(module)}.py"] = RELATIVE_IMPORT.sub(rewrite, source)
    return sources


def export_code(entry: str, folder: str | os.PathLike[str]) -> None:
    """Writes `entry` and all it imports into `folder`."""
    if IS_FLAT_COPY:
        return  # Transformers itself copies the files of a model that it loaded as remote code.
    sources = flatten_sources(entry)
    # Transformers gives two folders of one name and one config code the same model class, the first it loaded.
    # Every config imports this file, so a digest of all the code here keeps different versions apart.
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()
    sources["configuration_export.py"] += f"\n\n# Digest of the exported code: {digest}\n"
    for name, source in sources.items():
        path = Path(folder, name)
        path.unlink(missing_ok=True)  # It may be a link into the Hub cache.
        path.write_text(source, encoding="utf-8")


def missing_code(folder: Path, auto_map: object) -> list[str]:
    """Faults of a folder that holds only some of the code that its `auto_map` needs. Nothing is imported."""
    entries = auto_map.values() if isinstance(auto_map, dict) else ()
    wanted = {entry.partition(".")[0]: "config.json" for entry in entries if isinstance(entry, str)}
    present = {path.stem: path for path in folder.glob("*.py") if path.is_file()}
    pending = [name for name in wanted if name in present]
    if not pending:
        return []  # The weights alone are whole too: this package brings the code.
    while pending:
        path = present[pending.pop()]
        for match in RELATIVE_IMPORT.finditer(path.read_text(encoding="utf-8", errors="replace")):
            if match["dots"] == "." and match["module"] not in wanted:
                wanted[match["module"]] = path.name
                pending += [match["module"]] if match["module"] in present else []
    return [f"{name}.py is missing, and {user} needs it." for name, user in wanted.items() if name not in present]
