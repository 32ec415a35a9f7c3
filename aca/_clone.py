"""Finding `aca.solvers` in a clone that has no symbolic links.

Git on Windows writes the link `aca/solvers` as a text file. Importing this module then loads the
package from the folder that the link stands for, so it must come before any other import.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def _load_solvers(folder: Path) -> None:
    spec = spec_from_file_location("aca.solvers", folder / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    package = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(package)
    vars(sys.modules["aca"])["solvers"] = package


_LINK = Path(__file__).parent / "solvers"
if _LINK.is_file():
    _load_solvers(_LINK.parents[1] / "solvers")
