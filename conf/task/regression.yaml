_target_: trainer.tasks.regression.Regression
