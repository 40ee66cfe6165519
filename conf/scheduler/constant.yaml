_target_: trainer.engine.schedules.Constant
warmup_steps: null  # the steps in which the learning rate rises
