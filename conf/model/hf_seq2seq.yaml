# Pretrained weights need a lower learning rate than the default, such as optimizer.lr=3e-4 for T5.
_target_: trainer.tasks.models.huggingface.seq2seq
name_or_path: ???  # such as google-t5/t5-small, or a folder
pretrained: true  # false takes only the architecture
config: {}  # changes to the model's config.json
dtype: null  # float32, bfloat16 or float16. null is float32, or the file's type for what lora freezes
vocab_size: from_data
context: from_data.longest
