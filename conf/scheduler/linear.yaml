_target_: trainer.engine.schedules.Linear
warmup: 0.05  # a fraction of the run
final: 0.0  # a fraction of the peak rate
