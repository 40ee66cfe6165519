_target_: trainer.tasks.language_model.LanguageModel
