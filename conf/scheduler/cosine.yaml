_target_: trainer.engine.schedules.Cosine
warmup: 0.05  # a fraction of the run
final: 0.1  # a fraction of the peak rate
