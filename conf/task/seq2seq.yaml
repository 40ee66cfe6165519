_target_: trainer.tasks.seq2seq.Seq2Seq
label_smoothing: 0.0  # in training only
