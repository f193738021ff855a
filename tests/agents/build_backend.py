"""Builds an editable wheel as setuptools does, with a finder and a script, and with no network."""

import zipfile
from pathlib import Path

FINDER = """import sys
from importlib.machinery import PathFinder
class Finder:
    def find_spec(name, path, target=None):
        return PathFinder.find_spec(name, [{source!r}]) if name == "shop" else None
sys.meta_path.append(Finder)
"""


def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    info, name = "shop-1.dist-info", "shop-1-py3-none-any.whl"
    files = {
        "__editable__.shop-1.pth": "import __editable___shop_1_finder\n",
        "__editable___shop_1_finder.py": FINDER.format(source=str(Path.cwd() / "src")),
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: shop\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\nshop = shop:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(Path(wheel_directory, name), "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return name
