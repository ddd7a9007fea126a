import time
from contextlib import contextmanager

from amago_like.system.supervisor import Supervisor


class SlowToFree:
    def __init__(self, pipe):
        self.pipe = pipe

    def __del__(self):
        self.pipe.send("freeing")
        time.sleep(30)


@contextmanager
def freeing_service(pipe):
    def answer(marker):
        try:
            SlowToFree(pipe)
            time.sleep(30)
        finally:
            marker.touch()

    yield answer


def test_a_stop_that_lands_in_a_finalizer_still_unwinds_the_server_quietly(tmp_path, capfd):
    supervisor = Supervisor("fork", grace_seconds=20)
    server = supervisor.serve(freeing_service, "freeing", "The server")
    server.send(tmp_path / "unwound")
    assert server.poll(20) and server.receive() == "freeing"
    supervisor.close()
    assert (tmp_path / "unwound").exists()
    assert "Terminated" not in capfd.readouterr().err
