"""An ordinary module's blocks close with each Trainer call. A deferred module's keep running."""

import pytest

from tests.engine.kit import Net, make_trainer, shuffled
from trainer import ChainStrategy, Refused
from trainer.chain import Block, Phase, Runtime, deferred


def fitted(is_deferred):
    """Returns a Trainer after one step, its module, and the list that receives each start and close."""
    events = []

    class Closing(Runtime):
        def close(self):
            events.append("close")

    class Watched(Block):
        claims = (Phase.MODULE,)

        def start(self, site):
            events.append("start")
            return Closing()

    trainer, module = make_trainer(ChainStrategy([Watched()]), max_steps=1), Net()
    if is_deferred:
        deferred.mark(module)
    trainer.fit(module, shuffled())
    return trainer, module, events


def test_an_ordinary_module_gets_a_new_chain_for_each_call():
    trainer, module, events = fitted(is_deferred=False)
    trainer.validate(module, shuffled(), verbose=False)
    trainer.strategy.close()
    assert events == ["start", "close", "start", "close"]


def test_a_deferred_module_is_evaluated_by_the_chain_that_trained_it():
    trainer, module, events = fitted(is_deferred=True)
    assert trainer.validate(module, shuffled(), verbose=False)
    assert events == ["start"]
    trainer.strategy.close()
    trainer.strategy.close()
    assert events == ["start", "close"]


@pytest.mark.parametrize("call", ["fit", "load", "validate after close"])
def test_a_deferred_module_is_never_started_again(call, tmp_path):
    trainer, module, events = fitted(is_deferred=True)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    if call == "validate after close":
        trainer.strategy.close()
    with pytest.raises(Refused, match="can only be evaluated as it is"):
        if call == "fit":
            trainer.fit(module, shuffled())
        else:
            trainer.validate(module, shuffled(), ckpt_path=path if call == "load" else None)
    assert events == ["start", "close"]
