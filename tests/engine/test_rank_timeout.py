from accelerate.state import AcceleratorState


def test_a_limit_on_waiting_for_ranks_does_no_harm_in_one_process(experiment):
    AcceleratorState._reset_state(reset_partial_state=True)  # it reads its arguments only once
    run = experiment(rank_timeout_minutes=5, epochs=1)
    run.learn()
    assert run.outcome["gradient_steps"] > 0
