# Pretrained weights need a lower learning rate than the default, such as optimizer.lr=5e-5.
_target_: trainer.tasks.models.huggingface.classifier
name_or_path: ???  # such as distilbert/distilbert-base-uncased, or a folder
pretrained: true  # false takes only the architecture
config: {}  # changes to the model's config.json
labels: from_data
dtype: null  # float32, bfloat16 or float16. null is float32, or the file's type for what lora freezes
vocab_size: from_data
context: from_data
pad_token_id: from_data
