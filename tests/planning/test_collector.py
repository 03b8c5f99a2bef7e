import gc

from qconvert.planning.collector import collecting_only_new, collector_paused


def test_the_collector_is_left_as_it_was():
    frozen = gc.get_freeze_count()
    with collector_paused():
        built = [[] for _ in range(100_000)]
        assert not gc.isenabled()
    assert gc.isenabled() and gc.get_freeze_count() <= frozen
    gc.freeze()
    try:
        with collecting_only_new(len(built)):
            pass
        assert gc.get_freeze_count() > len(built)
    finally:
        gc.unfreeze()


def test_a_small_model_does_not_delay_collections():
    frozen = gc.get_freeze_count()
    with collecting_only_new(1000):
        assert gc.get_freeze_count() == frozen
