"""Rules about the source that import-linter can't state."""

import ast
import re

import torch
from helpers import ROOT

from common import torch_private
from moco.methods.table import METHODS

SOURCES = {path: path.read_text() for path in (*ROOT.glob("moco/**/*.py"), *ROOT.glob("common/*.py"))}


def asks_which_method(node):
    words = {repr(name) for name in METHODS} | {entry.load().__name__ for entry in METHODS.values()}
    if isinstance(node, ast.Compare):
        on_a_mapping = all(isinstance(operator, ast.In) for operator in node.ops) and ast.unparse(node.left) in words
        parts = {ast.unparse(part) for part in ast.walk(node)}
        return any(part.endswith(".method") for part in parts) or (bool(parts & words) and not on_a_mapping)
    is_test = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
    return is_test and any(ast.unparse(part) in words for part in ast.walk(node))


def test_nothing_outside_methods_asks_which_method_it_has():
    for example in ("options.method == name", "name in ('v3', 'x')", "isinstance(model, MoCoV3 | int)"):
        assert any(map(asks_which_method, ast.walk(ast.parse(example))))
    found = [
        f"{path.name}:{node.lineno}"
        for path, source in SOURCES.items()
        if path.parent.name != "methods"
        for node in ast.walk(ast.parse(source))
        if asks_which_method(node)
    ]
    assert found == []


def test_private_parts_of_torch_stand_in_one_file():
    private = re.compile(r"\b(torch|c10d)(\.\w+)*\._[a-zA-Z]|from torch\S* import _|\._modules\b")
    assert [path.name for path, source in SOURCES.items() if private.search(source)] == ["torch_private.py"]


def test_the_private_parts_that_only_some_machines_reach_still_exist():
    assert callable(torch.distributed.distributed_c10d._abort_process_group)
    assert callable(torch.cpu._is_avx512_bf16_supported) and callable(torch.cpu._is_amx_tile_supported)
    if torch.backends.cuda.is_built():
        assert callable(torch._C._cuda_endAllocateToPool) and callable(torch._C._cuda_releasePool)
    network = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU())
    twin = torch_private.with_child(network, "1", torch.nn.Tanh())
    assert (twin[0] is network[0], type(twin[1]), type(network[1])) == (True, torch.nn.Tanh, torch.nn.ReLU)
