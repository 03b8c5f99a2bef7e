import gc

from qconvert.planning.collector import collector_paused


def test_pausing_leaves_the_collector_as_it_was():
    frozen = gc.get_freeze_count()
    with collector_paused():
        assert not gc.isenabled()
    assert gc.isenabled() and gc.get_freeze_count() <= frozen
    gc.freeze()
    try:
        with collector_paused():
            pass
        assert gc.get_freeze_count() > frozen
    finally:
        gc.unfreeze()
