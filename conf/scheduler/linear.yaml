_target_: trainer.engine.schedules.Linear
warmup: 0.05  # the fraction of the run in which the learning rate rises
warmup_steps: null  # takes the place of warmup
final: 0.0  # the last value, as a fraction of the peak learning rate
