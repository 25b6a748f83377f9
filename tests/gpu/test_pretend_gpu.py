"""The GPU's tests on the pretend GPU, and how much of the code for CUDA they reach."""

import ast
import re
from importlib.util import find_spec

import coverage
import pytest
from helpers import ROOT, finish, start

pytestmark = [pytest.mark.slow, pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")]

CUDA_ONLY_FILES = re.compile(r"triton|graph\.py|gpu_jpeg\.py|memory\.py|fast_path\.py")
NAMES_CUDA = re.compile(r"cuda|nccl|on_gpu|gpu_jpeg|_graph\b|_pool\b")


def lines_for_cuda(path):
    """The functions of a file that is there for CUDA. Elsewhere, those that call it, and branches that ask for it."""
    tree = ast.parse(path.read_text())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    if not CUDA_ONLY_FILES.search(path.name):
        branches = [node for node in ast.walk(tree) if isinstance(node, ast.If)]
        guarded = [node for node in branches if NAMES_CUDA.search(ast.unparse(node.test))]
        functions = guarded + [node for node in functions if "torch.cuda." in ast.unparse(node)]
    return {line for node in functions for line in range(node.body[0].lineno, node.end_lineno + 1)}


def test_the_gpu_tests_pass_and_reach_95_percent_of_the_lines_for_cuda(tmp_path):
    settings = tmp_path / "coverage.ini"
    sources = f"{ROOT}/moco,{ROOT}/common"
    settings.write_text(f"[run]\nsource = {sources}\ndata_file = {tmp_path}/lines\npatch = subprocess\n")
    command = ("-m", "coverage", "run", "--rcfile", settings, "-m", "pytest", "-q", "-p", "pretend_gpu.plugin")
    parts = {
        "gpu": ("tests/gpu/test_gpu.py", "tests/kernels/test_kernels.py", "-m", "gpu"),
        "pretend": ("tests/gpu/pretend_gpu_checks.py",),
    }
    env = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    running = [
        start(*command, "-p", "no:cacheprovider", f"--basetemp={tmp_path / name}", *tests, env=env, cwd=ROOT)
        for name, tests in parts.items()
    ]
    for process in running:
        assert "skipped" not in finish(process, seconds=1500)

    measured = coverage.Coverage(config_file=settings)
    measured.combine()
    total, missed = 0, []
    for path in (*ROOT.glob("moco/**/*.py"), *ROOT.glob("common/*.py")):
        _, statements, _, missing, _ = measured.analysis2(str(path))
        wanted = lines_for_cuda(path)
        total += len(wanted.intersection(statements))
        missed += [f"{path.relative_to(ROOT)}:{line}" for line in sorted(wanted.intersection(missing))]
    print(f"{total - len(missed)} of {total} lines; not reached: {missed}")
    assert total > 400
    assert len(missed) <= 0.05 * total, missed
