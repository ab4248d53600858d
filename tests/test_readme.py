import re
from pathlib import Path

from tests import tiny


def test_the_readmes_loop_runs(checkpoint, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace(tiny.SMOL, str(checkpoint("llama"))), names)
    assert names["state"].optimizer[1].count == 5 and len(names["step"].programs) == 1
    assert "triton_rope_attention" in capsys.readouterr().out
