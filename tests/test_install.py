"""roofcast as its users get it: installed from a wheel or a git URL, and run far from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PACKAGES = ("catalog", "cli", "kernels", "probes", "roofline", "server")


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that building leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for package in (*PACKAGES, "package"):
        shutil.copytree(CHECKOUT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, so that both are checked."""
    built = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", built, source, cwd=built)
    return next(built.glob("*.whl"))


def install(requirement, folder):
    """Into a new environment that borrows this one's libraries, but not its editable roofcast. Returns the command."""
    venv.create(folder / "env")
    (site,) = folder.glob("env/lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    run(folder / "env/bin/python", "-m", "pip", "install", *options, requirement, cwd=folder)
    where = run(folder / "env/bin/python", "-c", "import roofcast.cli as cli; print(cli.__file__)", cwd=folder)
    assert where.startswith(str(site))
    return folder / "env/bin/roofcast"


def test_the_wheel_holds_every_file_and_asks_for_torch_only_in_an_extra(wheel, source):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = message_from_bytes(archive.read(next(name for name in names if name.endswith("/METADATA"))))
    files = (path for package in PACKAGES for path in (source / package).rglob("*") if path.is_file())
    assert {name for name in names if ".dist-info/" not in name} == {
        f"roofcast/{path.relative_to(source)}" for path in files
    } | {f"roofcast/{name}" for name in ("__init__.py", "__init__.pyi", "py.typed")}
    heavy = [need for need in metadata.get_all("Requires-Dist") if need.startswith(("torch", "triton", "nvidia"))]
    assert len(heavy) == 3
    assert all('extra == "probe"' in need for need in heavy)


def test_from_a_wheel_it_probes_plans_and_reports(wheel, tmp_path):
    roofcast = install(wheel, tmp_path)
    run(roofcast, "probe", "--device", "cpu", "--quick", "--only", "bandwidth,matmul", "-o", "cpu.json", cwd=tmp_path)
    plan = json.loads(run(roofcast, "plan", "Qwen3-0.6B", "--gpu", "cpu.json", "--json", cwd=tmp_path))
    assert plan["calibration"]["source"] == "probed"
    script = "from roofcast import Workload, plan; print(plan('Qwen3-8B', 'l40s', Workload(rate=1)).fleet.gpus)"
    assert run(roofcast.with_name("python"), "-c", script, cwd=tmp_path) == "1\n"
    run(roofcast, "compare", "h100-sxm", "l40s", "-o", "report.html", cwd=tmp_path)
    assert "data:image/svg+xml" in (tmp_path / "report.html").read_text()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url_it_plans(source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository")
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run(*git, *command, cwd=repository)
    roofcast = install(f"git+{repository.as_uri()}", tmp_path)
    plan = json.loads(run(roofcast, "plan", "Qwen3-8B", "--gpu", "l40s", "--json", cwd=tmp_path))
    assert plan["calibration"]["source"] == "published"
