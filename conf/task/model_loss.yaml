_target_: trainer.tasks.model_loss.ModelLoss
