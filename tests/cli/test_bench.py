import json

from amago_like.cli import main


def test_bench_reports_rates_beside_their_limits(launch):
    output = launch(
        "-m", "amago_like", "bench", "load", "context-512", "collect-small-a", "--json"
    ).finish()
    report = json.loads(output[output.index("{") :])
    assert list(report["cases"]) == ["collect-small-async", "load", "context-512"]
    assert all(case["rate"] > 0 < case["share_of_limit"] for case in report["cases"].values())
    assert report["cases"]["context-512"]["memory_growth_mb"] > 0
    assert report["yardsticks"]["Gymnasium async frames/s"] > 0


def test_an_unknown_case_is_refused(capsys):
    assert main(["bench", "lode"]) == 2
    assert "Did you mean 'load'?" in capsys.readouterr().err
