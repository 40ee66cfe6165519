"""Lightning's callbacks across a resume on the command line."""

from tests.engine.kit import assert_same

STOP = "+callbacks.stop={_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val_step,patience:1}"
AVERAGE = "+callbacks.average={_target_:pytorch_lightning.callbacks.EMAWeightAveraging,decay:0.5}"


def test_repeating_the_command_of_a_run_that_stopped_early_trains_nothing(project):
    command = ("run", STOP, "trainer.max_epochs=9", "resume=auto")
    project.toy(*command)
    step, history = project.summary("run")["step"], project.history("run")
    assert "EarlyStopping has ended this run" in project.toy(*command).text
    assert (project.summary("run")["step"], project.history("run")) == (step, history)


def test_a_finished_run_with_weight_averaging_is_extended_from_its_live_weights(project):
    project.toy("whole", AVERAGE, "scheduler=constant", "trainer.max_steps=7")
    project.toy("parts", AVERAGE, "scheduler=constant", "trainer.max_steps=4")
    project.run("resume=parts", "trainer.max_steps=7")
    assert_same(project.checkpoint("parts")["state_dict"], project.checkpoint("whole")["state_dict"])
