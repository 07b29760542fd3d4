"""Put the README, the examples and their kin on the site, so that every link also works in a clone."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
OUTSIDE_DOCS = [
    *("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "CITATION.cff", "LICENSE"),
    *("configs/*.yaml", "custom_generate/README.md", "examples/*.*"),
]
LOCAL_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")


def site_path(path: Path) -> str:
    name = path.resolve().relative_to(ROOT.resolve()).as_posix()
    return "index.md" if name == "README.md" else name.removeprefix("docs/")


def on_files(files, config):
    for pattern in OUTSIDE_DOCS:
        for path in sorted(ROOT.glob(pattern)):
            files.append(File.generated(config, site_path(path), abs_src_path=str(path)))


def on_page_markdown(markdown, page, **_):
    source_folder, site_folder = Path(page.file.abs_src_path).parent, posixpath.dirname(page.file.src_uri)
    return LOCAL_LINK.sub(
        lambda link: posixpath.relpath(site_path(source_folder / link[0]), site_folder or "."), markdown
    )
