"""The ways in which a user's factory may import its own code, and take its arguments.

Every model here multiplies the first pixel by a number, so the cache shows which code ran.
"""

import gc
import importlib
import pickle
import sys
import textwrap
import weakref
from collections import UserDict, UserList
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import latentcache as lc
from support import encode

NET = """
    import torch

    class Net(torch.nn.Module):
        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            return pixels[:, 0, 0, :1] * {}
"""
LOADS_NET = """
    from nets import Net

    def load():
        return Net()
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file under `tmp_path`. Whatever the test imports from there is forgotten after it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, source):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return file

    before = set(sys.modules)
    yield write
    for name in sys.modules.keys() - before:
        attributes = getattr(sys.modules[name], "__dict__", {})
        if str(tmp_path) in f"{attributes.get('__file__')} {attributes.get('__path__')}":
            del sys.modules[name]


@pytest.fixture
def white(tmp_path):
    (tmp_path / "white").mkdir()
    np.save(tmp_path / "white/frames.npy", np.full((1, 2, 8, 8, 3), 255, np.uint8))
    return tmp_path / "white"


@pytest.fixture
def number(white, cache):
    """Encode white frames with a file's `load`, or any other encoder, and return the latent."""

    def number(encoder, **options):
        encoder = f"{encoder}:load" if isinstance(encoder, Path) else encoder
        encode(white, cache, encoder, device="cpu", **options)
        return lc.open(cache).read("blocks/frames", 0)[0].item()

    return number


def test_a_factory_gets_its_own_neighbour_and_the_program_keeps_its_module(write, number):
    import models  # This is the module in tests/.

    write("code/models.py", NET.format(2))
    file = write("code/encoder.py", LOADS_NET.replace("nets", "models"))

    assert number(file) == 2
    assert sys.modules["models"] is models


def test_a_neighbour_that_the_program_has_imported_is_shared(write, number):
    sys.path.insert(0, str(write("code/config.py", "SCALE = 1").parent))
    importlib.import_module("config").SCALE = 3
    source = """
        import config

        def load():
            return lambda pixels: pixels[:, 0, 0, :1] * config.SCALE
    """

    assert number(write("code/encoder.py", source)) == 3


def test_a_factory_unpickles_a_whole_module_of_a_neighbours_class(write, number):
    folder = write("code/nets.py", NET.format(4)).parent
    sys.path.insert(0, str(folder))
    torch.save(importlib.import_module("nets").Net(), folder / "net.pt")
    del sys.path[0], sys.modules["nets"]
    source = """
        import torch

        def load(path):
            model = torch.load(path, weights_only=False)
            from nets import Net

            assert isinstance(model, Net)
            return model
    """

    assert number(write("code/encoder.py", source), args={"path": folder / "net.pt"}) == 4


@pytest.mark.parametrize("name", ["nets", "models"])
def test_a_neighbour_may_be_imported_only_in_forward(name, write, number):
    write(f"code/{name}.py", "SCALE = 5")
    source = f"""
        import torch

        class Lazy(torch.nn.Module):
            def forward(self, pixels):
                from {name} import SCALE

                return pixels[:, 0, 0, :1] * SCALE

        def load():
            return Lazy()
    """

    assert number(write("code/encoder.py", source)) == 5


def test_a_second_encode_runs_an_edited_neighbour(write, number):
    write("code/nets.py", NET.format(6))
    file = write("code/encoder.py", LOADS_NET)
    assert number(file) == 6

    write("code/nets.py", NET.format(7))

    with pytest.raises(lc.MismatchError, match="the canary"):
        number(file)
    assert number(file, replace=True) == 7


@pytest.mark.parametrize("condition", ["True", "other not in sys.path"])
def test_a_folder_that_a_factory_puts_first_wins_in_every_encode(condition, write, number):
    write("code/nets.py", NET.format(1))
    other = write("other/nets.py", NET.format(8)).parent
    source = f"""
        import sys

        other = {str(other)!r}
        if {condition}:
            sys.path.insert(0, other)
    """
    file = write("code/encoder.py", textwrap.dedent(source) + textwrap.dedent(LOADS_NET))

    assert [number(file), number(file)] == [8, 8]


@pytest.mark.parametrize(("edit", "expected"), [("insert(0, {!r})", 8), ("append({!r})", 1)])
def test_a_factory_may_add_a_folder_that_is_on_the_path_already(edit, expected, write, number):
    write("code/nets.py", NET.format(1))
    sys.path.insert(0, other := str(write("other/nets.py", NET.format(8)).parent))
    source = f"import sys\nsys.path.{edit.format(other)}\n{textwrap.dedent(LOADS_NET)}"

    assert number(write("code/encoder.py", source)) == expected


def test_a_factory_in_a_package_is_found_from_the_working_folder(
    write, number, tmp_path, monkeypatch
):
    write("code/my_lab/__init__.py", "")
    write("code/my_lab/nets.py", NET.format(9))
    write("code/my_lab/encoder.py", LOADS_NET.replace("nets", ".nets"))
    monkeypatch.chdir(tmp_path / "code")

    assert number("my_lab.encoder:load") == 9


def test_a_factorys_file_need_not_have_a_modules_name(write, number):
    write("code/nets.py", NET.format(10))

    assert number(write("code/my-encoder.py", LOADS_NET)) == 10


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_factory_scripts_a_neighbours_class(write, number):
    write("code/nets.py", NET.format(11))
    source = """
        import torch
        from nets import Net

        def load():
            return torch.jit.script(Net())
    """

    assert number(write("code/encoder.py", source)) == 11


def test_the_program_imports_and_pickles_a_neighbours_class_afterwards(write, number):
    write("code/nets.py", NET.format(12))
    number(write("code/encoder.py", LOADS_NET))

    net_class = importlib.import_module("nets").Net
    pickled = pickle.dumps(net_class())

    assert b"latentcache" not in pickled
    assert isinstance(pickle.loads(pickled), net_class)


@pytest.mark.parametrize(
    "read",
    [
        "(importlib.resources.files(my_lab) / 'scale.txt').read_text()",
        "pkgutil.get_data('my_lab', 'scale.txt')",
        "sys.modules['my_lab'].SCALE",
    ],
)
def test_a_neighbouring_package_works_with_the_standard_library(read, write, number):
    write("code/my_lab/__init__.py", "SCALE = 13")
    write("code/my_lab/scale.txt", "13")
    source = f"""
        import importlib.resources, pkgutil, sys
        import my_lab

        def load():
            scale = int({read})
            return lambda pixels: pixels[:, 0, 0, :1] * scale
    """

    assert number(write("code/encoder.py", source)) == 13


def test_a_plain_folder_does_not_hide_the_rest_of_a_namespace_package(write, number):
    write("code/vendor/weights/README", "A downloaded model.")
    sys.path.append(str(write("site/vendor/nets.py", NET.format(14)).parents[1]))

    assert number(write("code/encoder.py", LOADS_NET.replace("nets", "vendor.nets"))) == 14


def test_an_import_error_names_the_neighbour_as_the_user_does(write, number):
    write("code/nets.py", "")

    with pytest.raises(lc.EncoderError, match="encoder.py:2 .* name 'Net' from 'nets'"):
        number(write("code/encoder.py", LOADS_NET))


TAKES_CONTAINERS = """
    def load(scales, options):
        assert (type(scales), type(options), type(options["offsets"])) == (list, dict, list)
        return lambda pixels: pixels[:, 0, 0, :1] * sum(scales) + sum(options["offsets"])
"""


@pytest.mark.parametrize(
    "args",
    [
        OmegaConf.create({"scales": [1, 2], "options": {"offsets": [10, "${scales.1}"]}}),
        {"scales": UserList([1, 2]), "options": UserDict(offsets=UserList([10, 2]))},
        {"scales": [1, 2], "options": {"offsets": OmegaConf.create([10, 2])}},
    ],
)
def test_arguments_may_be_any_mapping_or_sequence(args, write, number, white, cache):
    file = write("code/encoder.py", TAKES_CONTAINERS)
    plain = {"scales": [1, 2], "options": {"offsets": [10, 2]}}

    assert number(file, args=args) == 15
    assert encode(white, cache, f"{file}:load", args=plain, device="cpu").encoded == 0
    live = lc.open(cache).encoder("blocks", args=args, trust_code=True, device="cpu")
    assert live(np.full((8, 8, 3), 255, np.uint8)).item() == 15


def test_a_dict_subclass_reaches_the_factory_unchanged(write, number):
    class Attributes(dict):
        scale = property(lambda self: self["scale"])

    source = """
        def load(config):
            return lambda pixels: pixels[:, 0, 0, :1] * config.scale
    """

    assert number(write("code/encoder.py", source), args={"config": Attributes(scale=16)}) == 16


def test_a_neighbour_keeps_its_plain_name_so_that_other_processes_can_unpickle_it(write, number):
    write("code/nets.py", NET.format(3))
    saves = """
        import pathlib, torch
        from nets import Net

        def load():
            torch.save(Net(), file := pathlib.Path(__file__).with_name("net.pt"))
            with torch.serialization.safe_globals([Net]):
                return torch.load(file, weights_only=True)
    """
    file = write("code/encoder.py", saves)

    assert number(file) == 3
    assert b"cnets\nNet\n" in file.with_name("net.pt").read_bytes()


def test_a_factorys_modules_are_released_when_the_next_one_runs(write, number):
    write("code/nets.py", NET.format(2) + "\n    MODEL = Net()\n")
    file = write("code/encoder.py", "from nets import MODEL\n\ndef load():\n    return MODEL\n")
    number(file)
    first, finders = weakref.ref(sys.modules["nets"].MODEL), len(sys.meta_path)

    number(file)

    gc.collect()
    assert first() is None
    assert len(sys.meta_path) == finders


def test_a_neighbour_that_the_program_has_since_imported_outlives_later_factories(write, number):
    write("code/nets.py", NET.format(2))
    write("other/nets.py", NET.format(3))
    file, other = (write(f"{folder}/encoder.py", LOADS_NET) for folder in ("code", "other"))
    number(file)
    net = importlib.import_module("nets").Net()

    assert [number(file), number(other, replace=True)] == [2, 3]

    assert type(pickle.loads(pickle.dumps(net))) is type(net)
    write("code/nets.py", NET.format(4))
    assert number(file, replace=True) == 4
