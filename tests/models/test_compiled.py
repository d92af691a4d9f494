"""What the compiler is told about a fused function's lengths."""

import torch

from models.parallel import compiled


def test_a_short_first_call_is_compiled_for_the_usual_length_and_serves_all(monkeypatch):
    hints, compile_with = [], torch.compile

    def backend(graph, _):
        inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        hints.append(next(each.node.hint for each in inputs if isinstance(each, torch.SymInt)))
        return graph

    def scaled(rows, gain):
        return rows * gain

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch, "compile", lambda function, **_: compile_with(function, backend=backend))
        fused = compiled.fused(scaled)
    with torch.compiler.set_stance("default"):
        for length in 3, 9000, 50:
            rows, gain = torch.randn(length, 8)[:, 2:6], torch.randn(1, 4)
            torch.testing.assert_close(fused(rows, gain), rows * gain)
    assert hints == [compiled.USUAL_ROWS]
