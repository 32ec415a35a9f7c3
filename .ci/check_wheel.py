"""Build the wheel, install it on its own, and solve with it from outside the checkout."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SOLVE = """
import math, pathlib, sys
import torch, aca, aca.solvers.methods

here = pathlib.Path(sys.argv[1])
for module in (aca, aca.solvers.methods):
    assert here in pathlib.Path(module.__file__).parents, module.__file__
assert (here / "aca" / "py.typed").exists() and not (here / "solvers").exists()

a = torch.tensor(-1.0, requires_grad=True)
aca.odesolve_adjoint(lambda t, z: a * z, torch.tensor(1.0), rtol=1e-6).backward()
assert abs(a.grad - math.exp(-1)) < 1e-5, a.grad
z = aca.odesolve_adjoint(lambda t, z: a * z, torch.tensor(1.0), compile="native")
assert abs(z - math.exp(-1)) < 1e-5, z
print("The installed wheel solves and differentiates, in native code too.")
"""


def python(*arguments: object, cwd: Path, env: dict[str, str] | None = None) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, env=env, check=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        site = folder / "site"
        python(
            "-m",
            "build",
            "--quiet",
            "--outdir",
            folder,
            Path(__file__).resolve().parents[1],
            cwd=folder,
        )
        (wheel,) = folder.glob("*.whl")
        python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, wheel, cwd=folder)
        paths = {"PYTHONPATH": str(site), "ACA_CACHE_DIR": str(folder / "builds")}
        python("-c", SOLVE, site, cwd=folder, env=os.environ | paths)


if __name__ == "__main__":
    main()
