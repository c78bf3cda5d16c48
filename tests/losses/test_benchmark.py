"""The job that times the losses on a card."""

import pytest

from benchmarks import losses


@pytest.mark.slow
def test_every_contender_is_timed_and_one_that_disagrees_is_refused(monkeypatch):
    pair = [c for c in losses.ON_A_CARD if c.inputs == "layers" and c.name != "`linear_kl_loss`"]
    monkeypatch.setattr(losses, "ON_A_CARD", pair)
    result = losses.prepare(quick=True)()
    plain, fused = result["milliseconds"].values()
    assert len(plain) == 3 and result["speedup"] == pytest.approx(min(plain) / min(fused), abs=1e-3)
    with pytest.raises(AssertionError):
        losses.seconds({pair[0]: lambda *_: [1.0], pair[1]: lambda *_: [1.1]}, losses.TINY, 1)
