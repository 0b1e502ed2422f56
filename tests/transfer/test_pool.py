import threading

from unickpt.transfer.pool import Pool


def test_light_jobs_get_more_threads_once_they_wait():
    on_all_ranks = threading.Barrier(3, timeout=60)
    arrivals = []
    Pool(3).run(range(3), lambda job, reader: arrivals.append(on_all_ranks.wait()), light=True)
    assert sorted(arrivals) == [0, 1, 2]
