from amago_like.engine.logging.reporting import describe_scores
from amago_like.envs.vector.histories import OVERALL_RETURN


def test_success_by_attempt_is_charted_in_the_order_of_the_attempts():
    metrics = {OVERALL_RETURN: 3, "Average Total Return in Lake": 3, "Episodes": 100}
    metrics |= {"Average Try 10 Success in Lake": 0.1, "Average Try 2 Success in Lake": 0.05}
    assert describe_scores(metrics).splitlines() == [
        "  Try 2 Success      0.05 ##",
        "  Try 10 Success     0.10 ####",
    ]


def test_one_plain_env_has_no_chart_and_many_envs_have_a_short_one():
    assert describe_scores({OVERALL_RETURN: 3, "Average Total Return in A": 3}) == ""
    lines = describe_scores({f"Average Total Return in E{n}": 5 for n in range(25)}).splitlines()
    assert lines[0].split()[-2:] == ["E0", "5.00"]
    assert lines[20:] == ["  and 5 more in summary.json"]
