from statistics import mean

import pytest
from servers import poisson, run, server

from roofcast.roofline.workload.request import TO_THE_END, Request


def test_least_busy_passes_over_a_long_reply_and_round_robin_does_not():
    def replicas(router):
        requests = [Request(1, 1000 if n == 0 else 1, sent=10 * n) for n in range(7)]
        run(server(), requests, replicas=3, router=router)
        return [request.replica for request in requests]

    assert replicas("least-busy") == [0, 1, 2, 1, 2, 1, 2]
    assert replicas("round-robin") == [0, 1, 2, 0, 1, 2, 0]


def test_at_random_each_replica_is_an_m_d_1_queue_and_the_others_wait_less():
    def wait(router):
        requests = poisson(4 * 0.6 / 5, [(10, 5)] * 20_000)
        run(server(max_sequences=1), requests, replicas=4, router=router)
        return mean(request.started - request.sent for request in requests)

    assert wait("random") == pytest.approx(5 * 0.6 / (2 * 0.4), rel=0.06)
    assert max(wait("least-busy"), wait("round-robin")) < wait("random") / 4


@pytest.mark.parametrize("router", ["least-busy", "round-robin", "random", "prefix"])
def test_littles_law_holds_for_a_fleet_of_clients_who_pause(router):
    requests = [Request(10, 5 + n % 9, pause=n % 7 if n >= 12 else 0) for n in range(4000)]
    run(server(max_sequences=2), requests, clients=12, replicas=3, router=router)
    rate = len(requests) / max(request.finished for request in requests)
    assert rate * mean(r.finished - r.sent + r.pause for r in requests) == pytest.approx(12, rel=0.01)


def test_prefix_keeps_chats_on_their_replicas_though_all_share_a_system_prompt():
    requests = [Request(400 + 64 * (n // 7), 9, 3 * n, (("system", 64), (n % 7, TO_THE_END))) for n in range(70)]
    run(server(), requests, replicas=3, router="prefix")
    homes = [{request.replica for request in requests[chat::7]} for chat in range(7)]
    assert all(len(home) == 1 for home in homes)
    assert set().union(*homes) == {0, 1, 2}
    assert all(request.cached >= request.input_len - 64 - 16 for request in requests[7:])


def test_prefix_gives_way_when_the_load_is_uneven():
    requests = [Request(100, 50, 0, (("document", 90),)) for _ in range(70)]
    run(server(), requests, replicas=2, router="prefix")
    assert [request.replica for request in requests] == [0] * 65 + [1] * 5
