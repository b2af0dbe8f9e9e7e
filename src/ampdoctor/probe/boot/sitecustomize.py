"""Python runs this at start-up because ampdoctor puts its folder first on PYTHONPATH."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder


def _start_probe(folder: str, plan: str) -> None:
    spec = importlib.util.spec_from_file_location("_ampdoctor_probe", os.path.join(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("_ampdoctor_probe.start").start(plan)


def _run_hidden_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    plan = os.environ.get("AMPDOCTOR_PLAN")
    if plan:
        try:
            _start_probe(os.path.dirname(here), plan)
        except Exception as error:
            # Python would print a note and go on, and the script would then run with no file guard.
            print("ampdoctor could not start in " + sys.executable + ": " + repr(error), file=sys.stderr, flush=True)
            os._exit(70)
    _run_hidden_sitecustomize()


_main()
