import threading

from unickpt.transfer.pool import Pool


def test_light_jobs_get_more_threads_once_they_wait():
    together = threading.Barrier(3, timeout=60)
    arrivals = []
    Pool(3).run(range(3), lambda job, reader: arrivals.append(together.wait()), light=True)
    assert sorted(arrivals) == [0, 1, 2]
