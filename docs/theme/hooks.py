"""MkDocs hooks that add files from outside docs/ to the site.

Every link in the manual is a path in the repository, so that it also works on GitHub. These hooks
give a page to each outside file that the manual uses, and point the links at those pages.
"""

import ast
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(f"examples/{path.name}" for path in ROOT.glob("examples/*.py"))

# The page of the site for each path in the repository that lies outside docs/.
PAGES = {
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "LICENSE": "license.md",
    "examples": "examples/index.md",
    **{path: path.removesuffix(".py") + ".md" for path in EXAMPLES},
}
PATHS = {page: path for path, page in PAGES.items()}
RELATIVE_LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+(?=(#[^)\s]*)?\))")


def markdown_of(path: str) -> str:
    if path == "examples":
        rows = [f"| [{name}]({name}) | {summary_of(name)} |" for name in EXAMPLES]
        return "\n".join(["# Example scripts", "", "| Script | Purpose |", "|---|---|", *rows])
    text = (ROOT / path).read_text()
    if path.endswith(".md"):
        return text
    language = "python" if path.endswith(".py") else "text"
    return f"# {path}\n\n````{language}\n{text}````\n"


def summary_of(script: str) -> str:
    return ast.get_docstring(ast.parse((ROOT / script).read_text())).splitlines()[0]


def on_files(files, config):
    for path, page in PAGES.items():
        files.append(File.generated(config, page, content=markdown_of(path)))
    return files


def on_page_markdown(markdown, page, config, files):
    here = page.file.src_uri
    folder = posixpath.dirname(PATHS.get(here, f"docs/{here}"))

    def link_in_site(match: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(folder, match[0]))
        if path not in PAGES and not path.startswith("docs/"):
            return match[0]  # MkDocs reports it as a broken link.
        target = PAGES.get(path, path.removeprefix("docs/"))
        return posixpath.relpath(target, posixpath.dirname(here) or ".")

    return RELATIVE_LINK.sub(link_in_site, markdown)
