import pytest

from tests.support.optional import require


@pytest.mark.parametrize(("setting", "outcome"), [("", pytest.fail.Exception), ("1", pytest.skip.Exception)])
def test_a_missing_package_fails_unless_a_skip_is_requested(setting, outcome, monkeypatch):
    monkeypatch.setenv("QCONVERT_SKIP_MISSING", setting)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="no_such_peer") as raised:
        require("no_such_peer.module")
    assert raised.type is outcome
