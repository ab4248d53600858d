import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import pytest

PAGE = """# Title
<!-- benchmarks.good -->
old table
<!-- end -->
Prose.
<!-- benchmarks.bad -->
kept table
<!-- end -->
<!-- benchmarks.gpu -->
Not measured.
<!-- end -->
"""


def test_the_command_rewrites_the_tables_of_the_benchmarks_that_succeed(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("tables", Path(__file__).parents[1] / "benchmarks/__main__.py")
    spec.loader.exec_module(tables := importlib.util.module_from_spec(spec))
    (package := tmp_path / "benchmarks").mkdir()
    for name, code in {"__init__": "", "good": r"print(r'| \1 |')", "bad": "print('half'); exit(1)"}.items():
        (package / f"{name}.py").write_text(code)
    (page := tmp_path / "page.md").write_text(PAGE)
    monkeypatch.setattr(tables, "ROOT", tmp_path)
    monkeypatch.setattr(tables, "PAGE", page)
    monkeypatch.setattr(sys, "argv", ["benchmarks"])
    with pytest.raises(SystemExit, match=r"as they were: bad\.$"):
        tables.main()
    assert f"torch {importlib.metadata.version('torch')}" in (source := tables.provenance())
    assert page.read_text() == PAGE.replace("old table", f"| \\1 |\n\n{source}")
