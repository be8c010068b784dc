"""Every Python example in the manual runs: each page top to bottom, in one namespace."""

import re
import sys
import textwrap
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_OPTIONAL_IMPORT = re.compile(r"^(?:import|from) (diffusers|peft|timm|transformers)", re.MULTILINE)
_DOWNLOAD = re.compile(r"pretrained=True|from_pretrained")


def extract_examples(page: Path) -> list[str]:
    """The page's blocks, padded to their own line numbers so that tracebacks point into it."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        for block in _BLOCK.finditer(text)
    ]


def needs_download(page: Path) -> bool:
    return any(map(_DOWNLOAD.search, extract_examples(page)))


def replace_downloads(monkeypatch):
    """Give the examples small random models in place of the pretrained ones."""
    import timm

    create_model = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **_: create_model(name, channels=(8, 8, 8, 8))
    )


@pytest.mark.parametrize(
    ("page", "download"),
    [pytest.param(page, False, id=page.name) for page in PAGES if extract_examples(page)]
    + [
        pytest.param(page, True, id=f"{page.name}-pretrained", marks=pytest.mark.slow)
        for page in PAGES
        if needs_download(page)
    ],
)
def test_examples_run(page, download, tmp_path, monkeypatch):
    # A real module, so that the classes that a page defines can be pickled.
    loader = SourceFileLoader(f"example_{page.stem}", str(page))
    module = module_from_spec(spec_from_loader(loader.name, loader))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    if needs_download(page) and not download:
        replace_downloads(monkeypatch)
    for source in extract_examples(page):
        for name in _OPTIONAL_IMPORT.findall(source):
            pytest.importorskip(name)
        exec(compile(source, str(page), "exec"), vars(module))


def test_every_python_block_is_extracted():
    for page in PAGES:
        fences = re.findall(r"```\s*py", page.read_text(encoding="utf-8"), re.IGNORECASE)
        assert len(extract_examples(page)) == len(fences), page.name
