"""A debugger can read the local variables of a fused forward."""

import io
import pdb

import torch

from .support import make_fused_and_unfused, make_images, make_parent


def forward(self, x):
    hidden = self.conv(x)
    normalized = self.bn(hidden)
    total = normalized + x
    return self.act(total)


def run_in_pdb(model, x, line_offset, expressions):
    """Return the output, and what pdb prints for each expression at a line of `forward`."""
    line = forward.__code__.co_firstlineno + line_offset
    commands = [f"tbreak {__file__}:{line}", "continue"]
    commands += [f"p 'value', {expression}" for expression in expressions]
    stdout = io.StringIO()
    debugger = pdb.Pdb(
        stdin=io.StringIO("\n".join([*commands, "continue"])),
        stdout=stdout,
        nosigint=True,
        readrc=False,
    )
    output = debugger.runcall(model, x)
    return output, stdout.getvalue().split("(Pdb) ")[3:-1]


def test_pdb_reads_a_pending_result():
    expressions = [
        "normalized.shape",
        "normalized.detach()[0, 0]",
        "normalized[0, 0, 0].tolist()",
        "(normalized > 0).sum()",
        "torch.cat([normalized, 2 * normalized]).std().item()",
        "normalized",
    ]
    x, results = make_images(), []
    for model in make_fused_and_unfused(make_parent(forward)):
        output, printed = run_in_pdb(model, x, 3, expressions)
        results.append((output, model.state_dict(), printed))
    torch.testing.assert_close(results[0][:2], results[1][:2])
    assert results[0][2] == results[1][2]
    assert [text.startswith("('value'") for text in results[0][2]] == [True] * len(expressions)


def test_earlier_variable_never_shows_a_later_result():
    x, expressions = make_images(), ["hidden", "total.tolist()[0][0][0]", "normalized"]
    actual, expected = (
        run_in_pdb(model, x, 4, expressions)[1]
        for model in make_fused_and_unfused(make_parent(forward))
    )
    assert actual == [*expected[:2], "('value', <fused into its user>)\n"]
