_target_: trainer.engine.schedules.Constant
