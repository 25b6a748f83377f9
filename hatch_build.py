"""A wheel gets `common` as `moco._common`, so that it and a user's own `common` can't hide each other."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_ALIAS = "import sys\n\nfrom moco._common import dist\n\nsys.modules[__name__] = dist\n"


class PrivateCommon(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        root, self._scratch = Path(self.root), tempfile.TemporaryDirectory()
        modules = {"common/dist.py": _ALIAS, "moco/_common/__init__.py": ""}  # the first is the one public name
        for path in (*root.glob("moco/**/*.py"), *root.glob("common/*.py")):
            name = re.sub("^common/", "moco/_common/", path.relative_to(root).as_posix())
            modules[name] = re.sub(r"^( *from )common\b", r"\1moco._common", path.read_text("utf-8"), flags=re.M)
        for number, (name, source) in enumerate(modules.items()):
            (copy := Path(self._scratch.name, str(number))).write_text(source, "utf-8")
            build_data["force_include"][str(copy)] = name
