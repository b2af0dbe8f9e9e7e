"""Python runs this at start-up because ampdoctor puts its folder first on PYTHONPATH, or from a `.pth` file."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


def _start_probe(package: str, plan: str) -> None:
    spec = ModuleSpec("_ampdoctor", None, is_package=True)
    spec.submodule_search_locations = [package]
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("_ampdoctor.probe.start").start(plan)


def _run_hidden_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    plan = os.environ.get("AMPDOCTOR_PLAN")
    if plan and "_ampdoctor" not in sys.modules:
        try:
            _start_probe(os.path.dirname(os.path.dirname(here)), plan)
        except Exception as error:
            # Python would print a note and go on, and the script would then run with no guard.
            print("ampdoctor could not start in " + sys.executable + ": " + repr(error), file=sys.stderr, flush=True)
            os._exit(70)
    if __name__ == "sitecustomize":
        _run_hidden_sitecustomize()


_main()
