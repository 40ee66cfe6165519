_target_: trainer.engine.schedules.WarmupStableDecay
warmup: 0.05  # the fraction of the run in which the learning rate rises
warmup_steps: null  # takes the place of warmup
decay: 0.2  # the fraction of the run in which it falls, at the end
final: 0.0  # the last value, as a fraction of the peak learning rate
