import sys

import demo


def test_the_demo_lands_on_the_dense_figure(tmp_path, monkeypatch, capsys):
    plot = tmp_path / "plots" / "demo.png"
    arguments = ["--limit", "4000", "--epochs", "8", "--plot", str(plot)]
    monkeypatch.setattr(sys, "argv", ["demo", *arguments])
    demo.main()
    lines = [line for line in capsys.readouterr().out.splitlines() if "%" in line]
    dense, _, ours = (float(line.split()[-2].rstrip("%")) for line in lines)
    assert ours == dense > 25
    assert plot.read_bytes().startswith(b"\x89PNG")
