"""Layer types declare, and everything else asks: the rest of the package neither imports a type nor branches on it."""

import ast
import re
from pathlib import Path

import pytest

import megatron_lite
from megatron_lite.config import NeoXArgs
from megatron_lite.config.layers.registry import BUILT_IN, sublayer_types
from megatron_lite.model.registry import MODULES

PACKAGE = Path(megatron_lite.__file__).parent
GENERIC = ("megatron_lite.config.layers.shared", "megatron_lite.config.layers.sublayer", "megatron_lite.config.section")
KEY_CLASSES = {
    base
    for name, config in sublayer_types()
    for base in config.__mro__
    if name in BUILT_IN and base.__module__.startswith("megatron_lite.")
}
OWN_KEY_CLASSES = {each for each in KEY_CLASSES if each.__module__ not in GENERIC}
CLASSES = OWN_KEY_CLASSES | {MODULES[name] for name in BUILT_IN}
OWN_MODULES = {each.__module__ for each in CLASSES} | {"megatron_lite.model.mixers", "megatron_lite.model.ffn"}
MAY_KNOW_THEM = OWN_MODULES | {
    f"megatron_lite.{name}" for name in ("config.layers.registry", "model.registry", "kernels", "interop")
}


def members(classes):
    return {name for each in classes for name in (*each.model_fields, *vars(each)) if not name.startswith("_")}


OWN_MEMBERS = members(OWN_KEY_CLASSES) - members(KEY_CLASSES - OWN_KEY_CLASSES) - set(dir(NeoXArgs))
STANDS_FOR_A_TYPE = re.compile(rf"_?(is|has|uses|any|all)_({'|'.join([*BUILT_IN, 'attention', 'ssm'])})s?(_layers?)?")


def is_within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def decisions(node):
    """The parts of a node whose value chooses what happens."""
    match node:
        case ast.If(test=part) | ast.IfExp(test=part) | ast.While(test=part) | ast.Subscript(slice=part):
            return [part]
        case ast.Compare() | ast.MatchValue() | ast.Call(func=ast.Attribute(attr="startswith" | "endswith" | "get")):
            return [node]
        case ast.Call(func=ast.Name(id="hasattr" | "isinstance")):
            return [node]
        case ast.comprehension(ifs=parts) | ast.Dict(keys=parts):
            return filter(None, parts)
    return []


def leaks(source):
    tree = ast.parse(source)
    # A decision may name a constant in place of the literal.
    constants = {ast.unparse(each.targets[0]): each.value for each in tree.body if isinstance(each, ast.Assign)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if is_within(prefix + alias.name, OWN_MODULES) or alias.name in {each.__name__ for each in CLASSES}:
                    yield node.lineno, f"imports {alias.name}"
        for name in (getattr(node, field, None) for field in ("id", "attr", "name", "arg")):
            if isinstance(name, str) and STANDS_FOR_A_TYPE.fullmatch(name):
                yield node.lineno, f"asks {name}"
        for part in (each for decision in decisions(node) for each in ast.walk(decision)):
            for each in ast.walk(constants.get(part.id, part)) if isinstance(part, ast.Name) else [part]:
                if isinstance(each, ast.Constant) and each.value in BUILT_IN:
                    yield part.lineno, f"branches on '{each.value}'"
                if isinstance(each, ast.Attribute) and each.attr in OWN_MEMBERS:
                    yield part.lineno, f"branches on {each.attr}"


def test_only_a_types_own_modules_know_it():
    found = {
        f"{path.relative_to(PACKAGE)}:{line} {what}"
        for path in PACKAGE.rglob("*.py")
        if not is_within(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts), MAY_KNOW_THEM)
        for line, what in leaks(path.read_text())
    }
    assert not found, "Let the type declare this in its config class or its module:\n" + "\n".join(sorted(found))


@pytest.mark.parametrize(
    "source",
    [
        "from megatron_lite.model.mixers.mamba2 import anything",
        "from megatron_lite.config.layers import attention",
        "import megatron_lite.model.ffn.mlp",
        "from megatron_lite.model.registry import Mamba",
        "fused = spec.name == 'mamba'",
        "if any(each.name in ('global', 'flash') for each in mixers): pass",
        "SSM = ('mamba', 'mamba2')\nstates = [each for each in mixers if each.name in SSM]",
        "slow = name.startswith('mamba')",
        "match name:\n case 'mla': pass",
        "cost = {'mlp': 8}[name]",
        "heads = config.has_attention",
        "size = 2 if config.mamba_state_size else 1",
        "if layer.config.prefers_flash_attn: pass",
    ],
)
def test_a_leak_is_found(source):
    assert list(leaks(source))
