"""Imports timm_cat as soon as timm has been imported.

Every Python process runs this at start-up, so it imports nothing that `site` has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


class _TimmFinder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != "timm":
            return None
        # Asking only the later finders cannot loop with another hook that delegates too.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _TimmLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _TimmLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        # The finder stays until now because libraries probe with find_spec without importing.
        if _FINDER in sys.meta_path:
            sys.meta_path.remove(_FINDER)
        try:
            import timm_cat  # noqa: F401
        except Exception as error:
            import logging

            # Not warnings.warn, which raises under `-W error`.
            logging.getLogger("timm_cat").warning("timm-cat could not register its models: %r", error)


_FINDER = _TimmFinder()


def install() -> None:
    if os.environ.get("TIMM_CAT_AUTOLOAD") != "0" and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
