"""In a real Jupyter kernel."""

import nbclient
import nbformat

CELLS = [
    "import torch, freebench\nfrom torch import nn",
    """\
class Norm(nn.Module):
    def forward(self, x):
        power = x.pow(2).mean(-1, keepdim=True)  # <b>
        return x * power.rsqrt()

model, x = nn.Sequential(Norm()), torch.randn(8, 64).half().index_fill(1, torch.tensor(0), 300)""",
    "with freebench.watch(model, quiet=True) as run:\n    y = model(x)\nrun",
    "run.findings[0]",
    "[run, run.findings, run.accuracy]",
    "result = freebench.rescue(model, x, quiet=True)\nresult",
    "freebench.apply(model, result.file)\nfreebench.check(model, x)",
    "freebench.same(lambda: x + 1, lambda: 1 + x, quiet=True)",
    "with freebench.watch(ignore='Cell In[2]:3', quiet=True) as run:\n    y = Norm()(x)\nrun.findings",
]


def test_cells_are_named_and_results_show_as_html():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in CELLS])
    nbclient.NotebookClient(notebook, kernel_name="python3", timeout=300).execute()
    outputs = [each for cell in notebook.cells for each in cell.outputs]
    assert [each.text for each in outputs if "FreebenchWarning" in each.get("text", "")] == []
    run, finding, listed, rescue, after, same, ignored = (each.data for each in outputs if "data" in each)
    assert "1. Cell In[2]:3: overflow (high)" in run["text/plain"]
    assert "power = x.pow(2)" in run["text/html"]
    assert "Cell In[2]:3" in finding["text/html"]
    assert "keepdim=True)  # &lt;b&gt;</pre>" in finding["text/html"]
    assert " at 0x" not in listed["text/plain"]
    assert "make this change to Cell In[2]" in rescue["text/html"]
    assert same["text/html"].startswith("<div")
    assert (after["text/plain"], ignored["text/plain"]) == ("[]", "[]")
